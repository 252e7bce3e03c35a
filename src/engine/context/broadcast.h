#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "engine/context/buffer_pool.h"

namespace shardwise {

/// This is one message: a piece of a large tensor, or several small ones that have one root.
struct Broadcast {
  int root = 0;
  std::vector<std::size_t> tensors = {};
  Pieces pieces = {};
  std::int64_t bytes = 0;

  /// Collective. The pieces have the root's values once the result has been waited for.
  [[nodiscard]] Pending start(Communicator& ranks, Backend& backend, BufferPool& buffers) const;
};

/// Returns the messages that send each tensor from its root, for those that have data.
std::vector<Broadcast> plan_broadcasts(std::span<const TensorView> tensors,
                                       std::span<const int> roots, bool coalesces = true);

/// Collective. Overwrites each of `tensors` on every rank with its root's; by default, rank 0's.
/// Views without data are left out, and each of the others travels from where it lies.
void broadcast_tensors(Communicator& ranks, std::span<const TensorView> tensors,
                       std::span<const int> roots = {});

}  // namespace shardwise
