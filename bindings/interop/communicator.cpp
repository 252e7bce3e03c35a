#include "comm/communicator.h"

#include <atomic>
#include <cmath>

#include "bindings.h"
#include "comm/conformance.h"
#include "comm/messages.h"
#include "comm/shared_memory.h"
#include "comm/wait.h"
#include "engine/context/broadcast.h"
#include "interop/python_ref.h"
#include "interop/signals.h"
#include "shardwise/error.h"
#include "util/lists.h"
#include "util/text.h"

namespace shardwise::bindings {
namespace {

/// This carries a Python exception through the core, so that it comes out as it went in.
class RaisedInPython final : public FailedWait {
 public:
  explicit RaisedInPython(const nb::python_error& error)
      : FailedWait(summary_of(error)), error_(std::make_shared<nb::python_error>(error)) {}

  void restore() const { nb::python_error(*error_).restore(); }

 private:
  static std::string summary_of(const nb::python_error& error) {
    const nb::module_ errors = nb::module_::import_("shardwise._base.errors");
    if (error.matches(errors.attr("CommunicationError"))) return nb::str(error.value()).c_str();
    return concat("an exchange with other ranks was interrupted by ",
                  nb::repr(error.value()).c_str());
  }

  std::shared_ptr<nb::python_error> error_;
};

/// Calls into Python during a collective, where any exception puts the ranks out of step for good.
template <class Call>
auto in_transport(const Call& call) {
  const nb::gil_scoped_acquire gil;
  const DeferredSignals deferred;
  try {
    return call();
  } catch (const nb::python_error& error) {
    throw RaisedInPython(error);
  }
}

WaitPolicy wait_policy(double timeout_seconds) {
  const auto where = [] {
    return in_transport([] {
      const nb::module_ callers = nb::module_::import_("shardwise._distributed.caller");
      return nb::cast<std::string>(callers.attr("where")(CurrentCall::name()));
    });
  };
  const auto where_others_are = [] {
    return in_transport([] {
      const nb::module_ stalls = nb::module_::import_("shardwise._distributed.stalls");
      return nb::cast<std::string>(stalls.attr("where_others_are")());
    });
  };
  return {.timeout = std::chrono::milliseconds(std::llround(timeout_seconds * 1000)),
          .where = where,
          .where_others_are = where_others_are};
}

/// Python uses this for the waits that it does itself.
struct PythonWait {
  PythonWait(int rank, double timeout_seconds, const nb::object& on_idle)
      : policy(wait_policy(timeout_seconds)), wait(policy, rank) {
    policy.on_idle = on_idle;
  }

  WaitPolicy policy;
  Wait wait;
};

/// Python sets it, and the core reads it without the GIL.
struct Flag {
  std::shared_ptr<std::atomic<bool>> is_set = std::make_shared<std::atomic<bool>>();
};

/// Adapts shardwise._distributed.transport.Transport.
class PythonCommunicator final : public Communicator {
 public:
  explicit PythonCommunicator(const nb::object& transport)
      : transport_(keep(transport)),
        rank_(nb::cast<int>(transport.attr("rank"))),
        size_(nb::cast<int>(transport.attr("size"))),
        has_nccl_(nb::cast<Flag>(transport.attr("has_nccl"))) {}

  // The name is not cached, since it changes with the first GPU buffer.
  [[nodiscard]] std::string name() const override {
    return in_transport([&] { return nb::cast<std::string>(transport_->attr("name")); });
  }

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }

  std::shared_ptr<Communicator> split(std::span<const int> members) override {
    return in_transport([&] {
      return std::make_shared<PythonCommunicator>(transport_->attr("split")(listed(members)));
    });
  }

  Pending all_to_all(const TensorView& send, std::span<const std::int64_t> send_counts,
                     const TensorView& receive,
                     std::span<const std::int64_t> receive_counts) override {
    return start("all_to_all", {send, receive}, listed(send_counts), listed(receive_counts));
  }

  Pending send_and_receive(std::span<const Pieces> send, std::span<const Pieces> receive) override {
    Pieces pieces;
    // Python gets all pieces in one list, and for each the rank that it is for or from.
    const auto peers_of = [&](std::span<const Pieces> by_rank) {
      std::vector<int> peers;
      for (int peer = 0; peer < size_; ++peer) {
        extend(pieces, by_rank[peer]);
        peers.insert(peers.end(), by_rank[peer].size(), peer);
      }
      return peers;
    };
    const std::vector<int> targets = peers_of(send);
    const std::vector<int> sources = peers_of(receive);
    return start("send_and_receive", std::move(pieces), targets, sources);
  }

  Pending all_gather(const TensorView& data) override { return start("all_gather", {data}); }
  Pending sum_integers(const TensorView& data) override { return start("sum_integers", {data}); }

  Pending reduce_scatter(const TensorView& send, const TensorView& receive) override {
    return start("reduce_scatter", {send, receive});
  }

  Pending broadcast(const TensorView& data, int root) override {
    return start("broadcast", {data}, root);
  }

  void require_intact() override {
    if (*has_nccl_.is_set) in_transport([&] { transport_->attr("require_intact")(); });
  }

  /// Collective. `self` must own this object.
  std::shared_ptr<Communicator> over_shared_memory(std::shared_ptr<Communicator> self,
                                                   double timeout_seconds) const {
    WaitPolicy policy = wait_policy(timeout_seconds);
    policy.on_idle = [transport = transport_] {
      in_transport([&] { transport->attr("on_idle")(); });
    };
    return with_shared_memory(std::move(self), policy, kSharedBytesPerRank, in_transport([&] {
                                return nb::cast<std::vector<int>>(transport_->attr("members"));
                              }));
  }

 private:
  template <class T>
  static std::vector<T> listed(std::span<const T> values) {
    return {values.begin(), values.end()};
  }

  template <class... Arguments>
  Pending start(const char* collective, std::vector<TensorView> buffers,
                const Arguments&... arguments) {
    return in_transport([&] {
      nb::list all;
      // The tensors have no owners, so that a pooled buffer is free as soon as its wait is over,
      // however long the transport holds on to them.
      for (const TensorView& b : buffers) {
        all.append(export_tensor({b.data, b.size, b.dtype, b.device}));
      }
      (all.append(arguments), ...);
      const PythonRef works = keep(transport_->attr(collective)(*all));
      // Only a wait that succeeds frees the buffers, since after a failure the transport's threads
      // may still write to them.
      return make_transfer([works, held = new std::vector(std::move(buffers))]() mutable {
        in_transport([&] {
          for (const nb::handle work : *works) work.attr("wait")();
        });
        delete std::exchange(held, nullptr);
      });
    });
  }

  PythonRef transport_;
  int rank_;
  int size_;
  Flag has_nccl_;
};

std::shared_ptr<Communicator> with_shared_memory_for(std::shared_ptr<Communicator> ranks,
                                                     double timeout_seconds) {
  const auto* python = dynamic_cast<const PythonCommunicator*>(ranks.get());
  if (python == nullptr) return with_shared_memory(std::move(ranks), wait_policy(timeout_seconds));
  return python->over_shared_memory(std::move(ranks), timeout_seconds);
}

void bind_waits(nb::module_& module) {
  nb::register_exception_translator([](const std::exception_ptr& thrown, void* /*payload*/) {
    try {
      std::rethrow_exception(thrown);
    } catch (const RaisedInPython& error) {
      error.restore();
    }
  });
  module.def("run_signal_handlers", &run_signal_handlers);
  nb::class_<Flag>(module, "Flag").def(nb::init<>()).def("set", [](Flag& flag) {
    *flag.is_set = true;
  });
  nb::class_<PythonWait>(module, "Wait")
      .def(nb::init<int, double, const nb::object&>(), nb::arg("rank"), nb::arg("timeout"),
           nb::arg("on_idle"))
      .def("check",
           [](PythonWait& self, double waited, const nb::callable& missing) {
             self.wait.check(Wait::Duration(waited),
                             [&] { return nb::cast<std::vector<int>>(missing()); });
           })
      .def("fail", [](const PythonWait& self, std::string_view cause) { self.wait.fail(cause); })
      .def("fail_for_gone", [](const PythonWait& self, const std::vector<int>& ranks) {
        self.wait.fail_for_gone(ranks);
      });
}

}  // namespace

void bind_ranks(nb::module_& module) {
  bind_signals(module);
  bind_waits(module);
  nb::class_<Communicator>(module, "Communicator")
      .def_static("single", &single_rank)
      .def_static("over",
                  [](const nb::object& transport) -> std::shared_ptr<Communicator> {
                    return std::make_shared<PythonCommunicator>(transport);
                  })
      .def("with_shared_memory", &with_shared_memory_for, WithoutGil())
      .def_prop_ro("name", &Communicator::name)
      .def_prop_ro("rank", &Communicator::rank)
      .def_prop_ro("size", &Communicator::size)
      .def("require_agreement", &require_agreement, WithoutGil())
      .def(
          "broadcast",
          [](Communicator& ranks, const std::vector<TensorView>& tensors) {
            broadcast_tensors(ranks, tensors);
          },
          WithoutGil())
      .def("gather_texts", &gather_texts, WithoutGil())
      .def("first_error", &first_error, WithoutGil())
      .def(
          "check_conformance",
          [](Communicator& ranks) {
            for (const ConformanceCheck& check : conformance_checks()) check.run(ranks);
            return mapped(conformance_checks(), &ConformanceCheck::name);
          },
          WithoutGil());
}

}  // namespace shardwise::bindings
