#pragma once

#include <vector>

namespace shardwise {

/// This is a set of the mesh's axes. Sets combine with | and &.
using Axes = unsigned;
inline constexpr Axes kDpShard = 1;
inline constexpr Axes kDpReplicate = 2;
inline constexpr Axes kPp = 4;
inline constexpr Axes kDp = kDpShard | kDpReplicate;

/// The ranks form a grid of (pp, dp_replicate, dp_shard), with the last axis varying fastest. The
/// ranks along dp_shard are a shard group, which holds one copy of the state. Those along
/// dp_replicate hold the same shard of it. Tensor-parallel ranks lie along those two axes as well,
/// since they share the state of an unsplit tensor just as data-parallel ones do.
struct DeviceMesh {
  int pp_size = 1;
  int replicate_size = 1;
  int shard_size = 1;
  int world_rank = 0;
  /// This many consecutive ranks read the same data.
  int tp_size = 1;

  [[nodiscard]] int dp_size() const { return replicate_size * shard_size; }
  /// Returns how many different micro-batches the ranks run at a time.
  [[nodiscard]] int data_size() const { return dp_size() / tp_size; }
  [[nodiscard]] int dp_rank() const { return world_rank % dp_size(); }
  [[nodiscard]] int pp_rank() const { return world_rank / dp_size(); }
  [[nodiscard]] int replicate_rank() const { return dp_rank() / shard_size; }
  [[nodiscard]] int shard_rank() const { return world_rank % shard_size; }

  /// Returns the ranks that differ from this one along `axes` only, in ascending order.
  [[nodiscard]] std::vector<int> group(Axes axes) const {
    std::vector<int> ranks;
    for (int rank = 0; rank < pp_size * dp_size(); ++rank) {
      const DeviceMesh other{pp_size, replicate_size, shard_size, rank};
      const Axes differing = (other.pp_rank() != pp_rank() ? kPp : 0) |
                             (other.replicate_rank() != replicate_rank() ? kDpReplicate : 0) |
                             (other.shard_rank() != shard_rank() ? kDpShard : 0);
      if ((differing & ~axes) == 0) ranks.push_back(rank);
    }
    return ranks;
  }

  /// Replicas divide their shard into subshards, and each sums the gradient of its own.
  /// This returns the index, within a bucket, of a data-parallel rank's subshard.
  [[nodiscard]] int subshard_of(int rank) const {
    return rank % shard_size * replicate_size + rank / shard_size;
  }
};

}  // namespace shardwise
