// What the 1-bit allreduce takes a scale over, and where those elements lie in the buckets.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "engine/plan/tensor_table.h"

namespace shardwise {

/// Tensors laid end to end, padded with zeros, and cut into one equal chunk per worker. A worker
/// sends one scale for the whole vector, and the mean comes back with one scale per chunk.
struct CompressedVector {
  /// That of its first tensor.
  std::string name;
  std::vector<std::size_t> tensors;
  std::int64_t size = 0;
  std::int64_t chunk_size = 0;

  [[nodiscard]] std::int64_t padding_in(int chunk) const;
};

/// Elements of this rank's shard that share their tensor, their chunk and the replica that averages
/// them. Who does that follows the buckets and not the chunks, which changes no number.
struct Cell {
  std::size_t tensor = 0;
  std::size_t vector = 0;
  int chunk = 0;
  int server = 0;
  /// In the bucket's shard.
  Range range;
  /// In the run of bits that goes to `server`.
  std::int64_t bit = 0;
};

enum class Joining : std::uint8_t { kEachTensorAlone, kWholeModel };

struct Cuts {
  std::vector<CompressedVector> vectors;
  /// By bucket.
  std::vector<std::vector<Cell>> cells;
  std::int64_t bits_per_server = 0;

  Cuts(const TensorTable& table, int workers, Joining joining);
};

}  // namespace shardwise
