#include "engine/plan/plan.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "layout/layout.h"
#include "shardwise/error.h"
#include "util/text.h"

namespace shardwise {
namespace {

template <class Value>
void require_positive(std::string_view name, Value value) {
  if (!(value > 0) || !std::isfinite(static_cast<double>(value))) {
    throw InvalidInput(concat(name, " must be a finite number above 0, but is ", value));
  }
}

int default_shard_size(const Options& options, bool compressed, int ranks, const Nodes& nodes) {
  if (options.stage == 0) return 1;
  if (!compressed) return ranks;
  if (nodes.count * nodes.most_ranks_on_one != ranks) {
    throw InvalidInput(
        "the nodes hold different numbers of ranks, so a compressed optimizer cannot "
        "take each as a shard group; pass shard_group_size");
  }
  return nodes.most_ranks_on_one;
}

/// `ranks` and the result count data-parallel ranks only.
int shard_size_of(const Options& options, bool compressed, int ranks, const Nodes& nodes) {
  if (options.stage < 0 || options.stage > 3) {
    throw InvalidInput(concat("stage must be 0, 1, 2 or 3, but is ", options.stage));
  }
  const int size = options.shard_group_size ? *options.shard_group_size
                                            : default_shard_size(options, compressed, ranks, nodes);
  if (size < 1 || ranks % size != 0) {
    throw InvalidInput(
        concat("shard_group_size must divide the number of ranks, ", ranks, ", but is ", size));
  }
  if (options.stage == 0 && size != 1) {
    throw InvalidInput(concat("stage 0 shards nothing, so shard_group_size cannot be ", size,
                              "; use stage 1, 2 or 3"));
  }
  return size;
}

std::optional<LossScale> loss_scale_of(const Options& options,
                                       std::span<const Parameter> parameters) {
  if (options.loss_scale) {
    const LossScale& scale = *options.loss_scale;
    require_positive("loss_scale", scale.initial);
    require_positive("the window of loss_scale", scale.window);
    require_positive("the hysteresis of loss_scale", scale.hysteresis);
    require_positive("the minimum of loss_scale", scale.minimum);
    if (scale.dynamic && scale.minimum > scale.initial) {
      throw InvalidInput(
          concat("loss_scale starts at ", scale.initial, ", below its minimum of ", scale.minimum));
    }
    return scale;
  }
  const bool trains_fp16 = std::ranges::any_of(parameters, [](const Parameter& p) {
    return p.group != Parameter::kNoGroup && p.weight.dtype == DType::kFloat16;
  });
  return trains_fp16 ? std::optional(LossScale{}) : std::nullopt;
}

/// A GPU's messages are as large as they can be while they still overlap compute.
std::int64_t gpu_bucket_size(int stage, std::span<const Parameter> parameters,
                             std::span<const Unit> units) {
  // The first and the last bucket of a pass overlap nothing, so each is a small share of the model.
  constexpr std::int64_t kBuckets = 32;
  const auto elements_sent = [&](const Parameter& p) {
    const bool is_trained = p.trainable && p.group != Parameter::kNoGroup;
    return is_trained || stage == 3 ? p.weight.size : 0;
  };
  std::int64_t size = sum_over(parameters, elements_sent) / kBuckets;
  // A unit's buckets leave together, so all but one would hold up the backward pass.
  const auto padded = [&](std::size_t t) { return round_up(parameters[t].weight.size, kBlock); };
  for (const Unit& unit : units) {
    if (unit.parent) size = std::max(size, sum_over(unit.tensors, padded));
  }
  return size;
}

void require_exact_if_split(const Options& options, bool compressed, const Partition& partition) {
  if (partition.splits.empty() && partition.tp_size == 1) return;
  const std::string model = partition.splits.empty()
                                ? "a tensor-parallel model"
                                : concat("the split '", partition.splits.begin()->first, "'");
  if (compressed || options.exchange_bits != 32) {
    throw InvalidInput(concat(compressed ? "a compressed optimizer" : "exchange_bits",
                              " cannot be used for ", model, ", since its errors are kept by ",
                              "data-parallel rank; use an exact optimizer and exchange"));
  }
}

}  // namespace

Plan Plan::resolve(const Options& options, bool compressed, std::span<const Parameter> parameters,
                   int rank, int ranks, const Nodes& nodes, const Partition& partition) {
  require_exact_if_split(options, compressed, partition);
  const bool crowded_nodes = nodes.count > 1 && nodes.most_ranks_on_one > 1;
  const int tp_size = partition.tp_size;
  const int shard_size = shard_size_of(options, compressed, ranks / tp_size, nodes) *
                         (options.stage == 0 ? 1 : tp_size);
  Plan plan{
      .stage = options.stage,
      .mesh = {partition.pp_size, ranks / shard_size, shard_size, rank, tp_size},
      .compressed = compressed,
      .ordered = options.reduction == Reduction::kAuto ? !crowded_nodes
                                                       : options.reduction == Reduction::kOrdered,
      .exchange_bits = options.exchange_bits,
      .bucket_size = options.bucket_size.value_or(default_bucket_size(ranks)),
      .clip_norm = options.clip_norm,
      .loss_scale = loss_scale_of(options, parameters),
      .max_skipped_steps = options.max_skipped_steps,
      .placement = Placement::resolve(options, parameters, nodes),
      .bits = Bits::resolve(options, parameters),
      .overlap_step = options.overlap_step && options.stage != 3,
      .reshard_after = options.reshard_after,
  };
  // A compressed rule's saved state follows the buckets, so their size must stay as it is.
  if (!options.bucket_size && plan.placement.device != Device::kCpu && !compressed) {
    plan.bucket_size =
        std::max(plan.bucket_size, gpu_bucket_size(plan.stage, parameters, partition.units));
  }
  if (options.reshard_after != ReshardAfter::kForward && options.stage != 3) {
    throw InvalidInput(concat("reshard_after is for stage 3, but stage is ", options.stage));
  }
  if (compressed) plan.bits.require_all_32("a compressed optimizer");
  if (!contains(std::array{32, 16, 8}, plan.exchange_bits)) {
    throw InvalidInput(concat("exchange_bits must be 32, 16 or 8, but is ", plan.exchange_bits));
  }
  if (plan.clip_norm) require_positive("clip_norm", *plan.clip_norm);
  require_positive("bucket_size", plan.bucket_size);
  require_positive("max_skipped_steps", plan.max_skipped_steps);
  require_positive("threads", plan.placement.threads);
  // No model is this large, and rounding it up cannot overflow.
  plan.bucket_size = std::min(plan.bucket_size, std::int64_t{1} << 60);
  if (plan.placement.uses_disk()) {
    plan.bucket_size = std::min(plan.bucket_size, kLargestDiskArray * plan.mesh.shard_size);
  }
  return plan;
}

void Plan::require_fit(const Partition& partition) const {
  if (stage == 3 && partition.units.empty()) {
    throw InvalidInput(
        "stage 3 gathers weights from PyTorch's module hooks, so a C++ program cannot use it; "
        "use stage 2");
  }
  if (stage != 3 && !partition.units.empty()) {
    throw InvalidInput(concat("units are for stage 3, but stage is ", stage));
  }
  if (has_exchange_errors() && !partition.tied.empty()) {
    throw InvalidInput(
        "exchange_bits=8 cannot be combined with tied, since each copy would have errors of its "
        "own and a checkpoint holds one; use exchange_bits=16");
  }
  if (compressed && !partition.tied.empty()) {
    throw InvalidInput(
        "a compressed optimizer cannot be combined with tied, since each stage would compress its "
        "copy differently; untie the weights, or use an uncompressed optimizer");
  }
}

std::string Plan::why_no_replicas() const {
  if (mesh.dp_size() == 1) return "that takes several ranks";
  return "all ranks form one shard group; for several, pass stage=0 or a smaller shard_group_size";
}

std::string Plan::exchange_warning() const {
  if (exchange_bits == 32 || quantizes_exchange()) return "";
  return concat("exchange_bits=", exchange_bits, " has no effect: ", why_no_replicas());
}

std::string Plan::clip_norm_text() const { return clip_norm ? exact_text(*clip_norm) : "none"; }

std::string Plan::loss_scale_text() const {
  if (!loss_scale) return "none";
  if (!loss_scale->dynamic) return exact_text(loss_scale->initial);
  return concat("dynamic from ", exact_text(loss_scale->initial), " (window ", loss_scale->window,
                ", hysteresis ", loss_scale->hysteresis, ", minimum ", loss_scale->minimum, ")");
}

std::string Plan::reshard_after_text() const {
  constexpr std::array kNames = {"forward", "backward", "step"};
  return kNames.at(static_cast<std::size_t>(reshard_after));
}

std::vector<std::string> Plan::signature() const {
  return {
      concat("stage=", stage),
      compressed ? "a compressed optimizer" : "an uncompressed optimizer",
      concat("shard_group_size=", std::max(mesh.shard_size / mesh.tp_size, 1)),
      concat("reduce=", ordered ? "ordered" : "native"),
      concat("exchange_bits=", exchange_bits),
      concat("bucket_size=", bucket_size),
      concat("clip_norm=", clip_norm_text()),
      concat("loss_scale=", loss_scale_text()),
      concat("max_skipped_steps=", max_skipped_steps),
      placement.signature(),
      concat("state_bits=", bits.state),
      concat("master_bits=", bits.master),
      concat("overlap_step=", overlap_step ? "True" : "False"),
      concat("reshard_after=", reshard_after_text()),
  };
}

}  // namespace shardwise
