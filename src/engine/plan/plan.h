#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "comm/nodes.h"
#include "engine/plan/bits.h"
#include "engine/plan/partition.h"
#include "engine/plan/placement.h"
#include "layout/device_mesh.h"
#include "shardwise/options.h"

namespace shardwise {

/// A plan is the options with every default resolved.
struct Plan {
  int stage = 2;
  DeviceMesh mesh;
  /// Shard groups are the workers of a compressed rule.
  bool compressed = false;
  bool ordered = true;
  int exchange_bits = 32;
  std::int64_t bucket_size = 0;
  std::optional<double> clip_norm;
  std::optional<LossScale> loss_scale;
  std::int64_t max_skipped_steps = 0;
  Placement placement;
  Bits bits;
  /// Stage 3 gathers nothing in its step, so there this is false.
  bool overlap_step = false;
  ReshardAfter reshard_after = ReshardAfter::kForward;

  /// Plans one pipeline stage of `ranks`. Throws InvalidInput for options that cannot be honoured.
  static Plan resolve(const Options& options, bool compressed,
                      std::span<const Parameter> parameters, int rank, int ranks,
                      const Nodes& nodes, const Partition& partition = {});

  /// Throws InvalidInput for a combination that cannot work.
  void require_fit(const Partition& partition) const;

  /// Returns all that must be equal on every rank, as lines for require_agreement().
  [[nodiscard]] std::vector<std::string> signature() const;

  /// Returns whether each reduction round goes across the replicas. See Reducer.
  [[nodiscard]] bool rounds_cross_replicas() const {
    return mesh.shard_size == 1 && !compressed && !quantizes_exchange();
  }

  /// These return whether replicas round the sums that they exchange, and feed the errors back.
  [[nodiscard]] bool quantizes_exchange() const {
    return exchange_bits < 32 && mesh.replicate_size > 1;
  }
  [[nodiscard]] bool has_exchange_errors() const {
    return quantizes_exchange() && exchange_bits == 8;
  }

  /// Returns why there are no replicas to exchange with, for a mesh that has none.
  [[nodiscard]] std::string why_no_replicas() const;
  /// Returns why `exchange_bits` was given in vain, or else an empty text.
  [[nodiscard]] std::string exchange_warning() const;

  /// Returns whether the CPU updates each bucket only when its weights are needed, while the GPU
  /// computes with those before it. With an all-gather behind it, all ranks would have to agree.
  [[nodiscard]] bool defers_update() const {
    return overlap_step && placement.offload == Offload::kCpu && mesh.shard_size == 1;
  }

  /// Returns how many buckets may travel while the next is packed. A GPU's are large, and each has
  /// about a block's compute to arrive in.
  [[nodiscard]] std::size_t buckets_in_flight() const {
    return placement.device == Device::kCpu ? 2 : 1;
  }

  /// Returns whether gradients may pile up on a rank instead of being sent.
  [[nodiscard]] bool may_accumulate_locally() const {
    return stage < 2 && (rounds_cross_replicas() ? mesh.dp_size() : mesh.shard_size) > 1;
  }

  [[nodiscard]] std::string clip_norm_text() const;
  [[nodiscard]] std::string loss_scale_text() const;
  [[nodiscard]] std::string reshard_after_text() const;
};

}  // namespace shardwise
