// This maps the vectors and chunks, over which the 1-bit allreduce takes scales, to the buckets.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "engine/plan/tensor_table.h"

namespace shardwise {

/// Tensors are laid end to end, padded with zeros, and cut into one equal chunk per worker. A
/// worker sends one scale for the whole vector, and the mean comes back with one scale per chunk.
struct CompressedVector {
  /// A vector is named after its first tensor.
  std::string name;
  std::vector<std::size_t> tensors;
  std::int64_t size = 0;
  std::int64_t chunk_size = 0;

  [[nodiscard]] std::int64_t padding_in(int chunk) const;
};

/// A cell's elements, all in this rank's shard, share their tensor, their chunk and the replica
/// that averages them. The buckets decide which replica that is, which changes no result.
struct Cell {
  std::size_t tensor = 0;
  std::size_t vector = 0;
  int chunk = 0;
  int server = 0;
  /// The range counts from the start of the bucket's shard.
  Range range;
  /// The cell starts here in the run of bits that goes to `server`.
  std::int64_t bit = 0;
};

enum class Joining : std::uint8_t { kEachTensorAlone, kWholeModel };

struct Cuts {
  std::vector<CompressedVector> vectors;
  /// Each bucket has a list of cells.
  std::vector<std::vector<Cell>> cells;
  std::int64_t bits_per_server = 0;

  Cuts(const TensorTable& table, int workers, Joining joining);
};

}  // namespace shardwise
