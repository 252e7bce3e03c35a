#pragma once

namespace shardwise {

/// Ranks as a grid. Each row of consecutive ranks is a shard group, which holds one copy of the
/// state. Each column is a set of replicas, which hold the same slice of it.
struct DeviceMesh {
  int ranks = 1;
  int rank = 0;
  int group_size = 1;

  [[nodiscard]] int groups() const { return ranks / group_size; }
  [[nodiscard]] int group() const { return rank / group_size; }
  [[nodiscard]] int position() const { return rank % group_size; }

  /// A bucket has one *slice* per position, and each slice one *part* per replica. The total
  /// gradient of a part is formed on one rank only: this gives that part's index in the bucket.
  [[nodiscard]] int subshard_of(int any_rank) const {
    return any_rank % group_size * groups() + any_rank / group_size;
  }
};

}  // namespace shardwise
