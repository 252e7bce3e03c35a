#include "comm/shared_memory.h"

#include <cstring>
#include <numeric>
#include <utility>

#include "comm/pipes.h"
#include "util/text.h"

namespace shardwise {
namespace {

Pipes::Runs cut(const TensorView& data, std::span<const std::int64_t> counts) {
  Pipes::Runs runs;
  std::int64_t at = 0;
  for (const std::int64_t count : counts) {
    runs.push_back(data.slice(at, count));
    at += count;
  }
  return runs;
}

class SharedMemoryCommunicator final : public Communicator {
 public:
  SharedMemoryCommunicator(std::shared_ptr<Communicator> inner, WaitPolicy policy,
                           std::int64_t bytes_per_rank, Job job)
      : inner_(std::move(inner)),
        policy_(std::move(policy)),
        bytes_per_rank_(bytes_per_rank),
        job_(std::move(job)) {
    if (job_.members.empty()) {
      job_.members.resize(inner_->size());
      std::iota(job_.members.begin(), job_.members.end(), 0);
    }
    pipes_ = Pipes::open(*inner_, job_.members, bytes_per_rank_, policy_, why_not_);
  }

  [[nodiscard]] std::string name() const override {
    if (pipes_) return inner_->name() + " and shared memory";
    if (why_not_.empty()) return inner_->name();
    return concat(inner_->name(), " (no shared memory: ", why_not_, ")");
  }

  [[nodiscard]] int rank() const override { return inner_->rank(); }
  [[nodiscard]] int size() const override { return inner_->size(); }

  std::shared_ptr<Communicator> split(std::span<const int> members) override {
    Job subgroup{.require_intact = job_.require_intact};
    for (const int member : members) subgroup.members.push_back(job_.members[member]);
    return with_shared_memory(inner_->split(members), policy_, bytes_per_rank_,
                              std::move(subgroup));
  }

  Pending all_to_all(const TensorView& send, std::span<const std::int64_t> send_counts,
                     const TensorView& receive,
                     std::span<const std::int64_t> receive_counts) override {
    if (!carries(send)) return inner_->all_to_all(send, send_counts, receive, receive_counts);
    const Pipes::Runs outgoing = cut(send, send_counts);
    const Pipes::Runs incoming = cut(receive, receive_counts);
    const TensorView& own = outgoing[rank()];
    if (own.size > 0) std::memcpy(incoming[rank()].data, own.data, own.bytes());
    return start(outgoing, incoming);
  }

  Pending all_gather(const TensorView& data) override {
    if (!carries(data)) return inner_->all_gather(data);
    const Pipes::Runs shares = cut(data, std::vector(size(), data.size / size()));
    return start(Pipes::Runs(size(), shares[rank()]), shares);
  }

  Pending reduce_scatter(const TensorView& send, const TensorView& receive) override {
    return inner_->reduce_scatter(send, receive);
  }

  Pending sum_integers(const TensorView& data) override {
    if (!carries(data)) return inner_->sum_integers(data);
    const std::size_t count = data.bytes() / sizeof(std::uint64_t);
    const auto terms = std::make_shared<std::vector<std::uint64_t>>(count * size());
    const TensorView all{terms->data(), data.bytes() * size(), DType::kByte, Device::kCpu, terms};
    // This rank's own term stays zero.
    return start(Pipes::Runs(size(), data), cut(all, std::vector(size(), data.bytes())), [=] {
      auto* sums = static_cast<std::uint64_t*>(data.data);
      for (std::size_t first = 0; first < terms->size(); first += count) {
        for (std::size_t i = 0; i < count; ++i) sums[i] += (*terms)[first + i];
      }
    });
  }

  Pending broadcast(const TensorView& data, int root) override {
    if (!carries(data)) return inner_->broadcast(data, root);
    Pipes::Runs incoming(size());
    incoming[root] = data;
    return start(Pipes::Runs(size(), rank() == root ? data : TensorView{}), incoming);
  }

 private:
  [[nodiscard]] bool carries(const TensorView& data) const {
    return pipes_ != nullptr && data.device == Device::kCpu;
  }

  Pending start(const Pipes::Runs& outgoing, const Pipes::Runs& incoming,
                std::function<void()> then = {}) {
    if (job_.require_intact) job_.require_intact();
    return make_transfer([pipes = pipes_, ticket = pipes_->post(outgoing, incoming),
                          after = std::move(then)]() mutable {
      pipes->wait(ticket);
      if (after) std::exchange(after, {})();
    });
  }

  std::shared_ptr<Communicator> inner_;
  WaitPolicy policy_;
  std::int64_t bytes_per_rank_;
  Job job_;
  std::shared_ptr<Pipes> pipes_;
  std::string why_not_;
};

}  // namespace

std::shared_ptr<Communicator> with_shared_memory(std::shared_ptr<Communicator> inner,
                                                 const WaitPolicy& policy,
                                                 std::int64_t bytes_per_rank, Job job) {
  if (inner->size() == 1) return inner;
  return std::make_shared<SharedMemoryCommunicator>(std::move(inner), policy, bytes_per_rank,
                                                    std::move(job));
}

}  // namespace shardwise
