#pragma once

#include <span>

#include "engine/context/buffer_pool.h"

namespace shardwise {

/// Packing a small view takes less time than a call of Gloo's from Python.
inline bool is_small(const TensorView& view) { return view.bytes() < 1 << 18; }

/// Returns the copies from `pieces` into `buffer`, end to end.
std::vector<Copy> packing(const Pieces& pieces, const TensorView& buffer);

/// Collective. Starts an all-to-all of views that lie anywhere, on either side of a GPU. Both lists
/// are indexed by rank. They travel as `dtype`, packed into buffers, and `receive` is filled by the
/// wait. What a rank sends to itself is copied at once, so it must be cut alike in both lists.
[[nodiscard]] Pending start_packed_exchange(Communicator& ranks, Backend& backend,
                                            BufferPool& buffers, DType dtype,
                                            std::span<const Pieces> send,
                                            std::span<const Pieces> receive);

}  // namespace shardwise
