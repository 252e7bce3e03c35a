// [Note: split tensors]
//
// Every slice of a tensor has its holders: all ranks of the pipeline stage for an unsplit tensor,
// the data-parallel ranks for a tensor-parallel slice, and only some of those for an expert. The
// holders add up their gradients and share the state, and nothing else differs between the three.
// Each element then lies on one rank of a copy, so norms count it once, and one divisor serves all.
//
// Of the holders that read the same data, only those that have a part of the gradient send one. If
// each has all of it, that is the first. The others' copies of the weight thus cannot drift.
#pragma once

#include <cstddef>
#include <map>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "engine/plan/partition.h"

namespace shardwise {

/// This says which ranks of a pipeline stage hold which slice, for tensors that lie alike.
struct Holders {
  /// These are in ascending order.
  std::vector<std::vector<int>> by_slice;
  /// This rank has this slice, and this place among its holders.
  int slice = 0;
  DeviceMesh mesh;

  struct Member {
    int rank = 0;
    int slice = 0;
    int shard_rank = 0;
  };

  static Holders all_ranks(const DeviceMesh& stage);

  /// Throws InvalidInput unless all slices are held alike. The message continues a sentence.
  static Holders of(std::span<const int> slice_by_rank, std::size_t slices,
                    const DeviceMesh& stage);

  /// Returns the ranks that have the whole tensor once between them, in ascending order. Those are
  /// the shard group of this number among the holders of each slice.
  [[nodiscard]] std::vector<Member> copy(int replica) const;
};

struct SplitTensor {
  Split split;
  std::vector<Slice> slices;
  /// This is an index into Splits::holders.
  std::size_t holders = 0;
  int own_number = 0;

  [[nodiscard]] const Slice& own() const { return slices[own_number]; }
};

struct Splits {
  /// The first are those of all unsplit tensors.
  std::vector<Holders> holders;
  std::map<std::string, SplitTensor, std::less<>> tensors = {};

  /// `numbers` has each rank's slices, end to end, in the order of the partition's splits. Throws
  /// InvalidInput for a split that cannot be trained.
  static Splits of(const Partition& partition, std::span<const int> numbers,
                   const DeviceMesh& stage);

  /// Returns null for a tensor that is not split.
  [[nodiscard]] const SplitTensor* find(std::string_view name) const;
};

}  // namespace shardwise
