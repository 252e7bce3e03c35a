#include "api/estimate.h"

#include <array>
#include <cmath>

#include "compress/kinds.h"
#include "engine/plan/plan.h"
#include "layout/layout.h"
#include "rules/registry.h"
#include "shardwise/error.h"
#include "util/lists.h"
#include "util/text.h"

namespace shardwise {
namespace {

constexpr double kFloat = 4;

/// Returns what one of `ranks` sends of a message that is scattered or gathered among them.
double others_shares(double bytes, int ranks) { return bytes * (ranks - 1) / ranks; }

double in_floats(Encoding encoding) {
  return static_cast<double>(encoded_bytes(encoding, kScaleGroup)) / kScaleGroup / kFloat;
}

Plan plan_of(const Workload& w, const Options& options, bool compressed) {
  if (w.nodes < 1 || w.ranks < 1 || w.ranks % w.nodes != 0) {
    throw InvalidInput(
        concat(counted(w.ranks, "rank"), " cannot be spread evenly over ", w.nodes, " nodes"));
  }
  std::array<Parameter, 1> model{};
  model[0].weight.dtype = w.dtype;
  return Plan::resolve(options, compressed, model, 0, w.ranks,
                       {.count = w.nodes, .most_ranks_on_one = w.ranks / w.nodes});
}

double padded_size(const Workload& w, const Plan& plan) {
  const std::array model = {TensorExtent{0, w.parameters, DTypes::of(w.dtype)}};
  return static_cast<double>(
      sum_over(plan_buckets(model, w.ranks, plan.bucket_size), &Bucket::size));
}

class Estimator {
 public:
  Estimator(const Workload& workload, const Options& options)
      : workload_(workload),
        compressed_(CompressedKind::find(workload.rule)),
        plan_(plan_of(workload, options, compressed_ != nullptr)),
        size_(padded_size(workload, plan_)),
        shard_(size_ / plan_.mesh.shard_size),
        item_(static_cast<double>(item_size(workload.dtype))) {}

  [[nodiscard]] Estimate run() const {
    Estimate result;
    // At stage 3 a custom optimizer has no full weights to step, so owners keep copies.
    const bool copies = workload_.rule.empty() && plan_.stage == 3;
    const bool has_masters = DTypes::of(workload_.dtype).has_master() || copies;
    const double masters = has_masters ? in_floats(plan_.bits.master_of(workload_.dtype)) : 0;
    const double arrays = resolve_rule(result.rule);
    const auto full = static_cast<double>(workload_.parameters);
    result.memory = {
        .weights = std::llround(item_ * (plan_.stage == 3 ? shard_ : full)),
        .state = std::llround(kFloat * shard_ * (masters + arrays)),
        .gradients = std::llround(kFloat * (shard_ + (accumulates_locally() ? full : 0))),
    };
    // The exchange's errors are held twice. A compressed rule's own later take the place of one.
    const std::int64_t errors = std::llround(exchange_errors());
    result.memory.gradients += errors;
    if (compressed_ == nullptr) result.memory.state += errors;
    const double every_step = rounds() + to_owners() + muon_directions() + weights();
    result.bytes_sent = std::llround(every_step + exact_exchange());
    if (compressed_ != nullptr && plan_.mesh.replicate_size > 1) {
      const double signs = 2 * others_shares(shard_ / 8, plan_.mesh.replicate_size);
      result.compressed_bytes_sent = std::llround(every_step + signs);
    }
    return result;
  }

 private:
  /// Returns the rule's state, in fp32 arrays of a shard's length.
  double resolve_rule(std::string& description) const {
    const std::array groups = {workload_.settings};
    if (workload_.rule.empty()) {
      plan_.bits.require_all_32("a custom optimizer");
      return workload_.state_bytes_per_parameter / kFloat;
    }
    if (compressed_ == nullptr) {
      const RuleKind& kind = RuleKind::named(workload_.rule);
      const Settings settings = kind.resolve(groups).front();
      description = kind.describe(settings);
      const StateMask in_use = kind.state_in_use(settings);
      double arrays = 0;
      for (std::size_t i = 0; i < kind.state.size(); ++i) {
        if (in_use[i]) arrays += in_floats(state_encoding(kind.state[i], plan_.bits.state));
      }
      return arrays;
    }
    const Settings settings = compressed_->resolve(groups).front();
    description = concat(compressed_->title, ", ", Decay::describe(settings, "decoupled"),
                         ", no bias correction");
    // The worker's error covers the shard and the server's a subshard. One worker has neither.
    const int workers = plan_.mesh.replicate_size;
    return static_cast<double>(compressed_->state.size() - 2) +
           (workers > 1 ? 1 + 1.0 / workers : 0);
  }

  [[nodiscard]] bool accumulates_locally() const {
    return workload_.micro_batches > 1 && plan_.may_accumulate_locally();
  }

  [[nodiscard]] double rounds() const {
    const int ranks = plan_.rounds_cross_replicas() ? plan_.mesh.dp_size() : plan_.mesh.shard_size;
    const double wire = plan_.ordered && !accumulates_locally() ? item_ : kFloat;
    const auto count = static_cast<double>(accumulates_locally() ? 1 : workload_.micro_batches);
    return count * others_shares(wire * size_, ranks);
  }

  /// Replicas reduce their subshards, unless the rounds did, and then all-gather them.
  [[nodiscard]] double exact_exchange() const {
    const double passes = plan_.rounds_cross_replicas() ? 1 : 2;
    const double width = plan_.has_exchange_errors() ? 1 + 2.0 / kBlock : plan_.exchange_bits / 8.0;
    return passes * others_shares(width * shard_, plan_.mesh.replicate_size);
  }

  [[nodiscard]] double exchange_errors() const {
    return plan_.has_exchange_errors() ? kFloat * (shard_ + size_ / plan_.mesh.dp_size()) : 0;
  }

  [[nodiscard]] double to_owners() const {
    return workload_.rule.empty() ? others_shares(kFloat * shard_, plan_.mesh.shard_size) : 0;
  }

  /// Each replica's owners get and return its share of the matrices, and the replicas then share.
  [[nodiscard]] double muon_directions() const {
    if (workload_.rule != Muon::kName) return 0;
    const DeviceMesh& mesh = plan_.mesh;
    const bool in_fp32 = Settings(Muon::kSettings, workload_.settings).flag("ns_fp32");
    const double bytes = (in_fp32 ? kFloat : 2) * shard_;
    return 2 * others_shares(bytes / mesh.replicate_size, mesh.shard_size) +
           others_shares(bytes, mesh.replicate_size);
  }

  [[nodiscard]] double weights() const {
    const DeviceMesh& mesh = plan_.mesh;
    if (plan_.stage < 3) {
      return others_shares(item_ * size_,
                           workload_.rule.empty() ? mesh.dp_size() : mesh.shard_size);
    }
    const double gathered = 2 * size_ - static_cast<double>(workload_.root_parameters);
    const double from_owners = to_owners() / kFloat * item_;
    return from_owners + static_cast<double>(workload_.micro_batches) *
                             others_shares(item_ * gathered, mesh.shard_size);
  }

  const Workload& workload_;
  const CompressedKind* compressed_;
  Plan plan_;
  double size_;
  double shard_;
  double item_;
};

}  // namespace

Estimate estimate(const Workload& workload, const Options& options) {
  return Estimator(workload, options).run();
}

}  // namespace shardwise
