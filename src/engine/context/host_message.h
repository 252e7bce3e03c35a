#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <vector>

#include "engine/context/buffer_pool.h"
#include "layout/layout.h"

namespace shardwise {

/// Gives the full tensor of an index, or a view without data for one that this rank does not have
/// or want.
using FullTensorOf = std::function<TensorView(std::size_t tensor)>;

/// This is one rank's share of a bucket, for Communicator::send_and_receive(). A large segment
/// travels from or to the tensor itself, which saves a copy. The small ones are packed into one
/// last piece, since each piece costs the transport a call.
struct HostMessage {
  /// A segment gets room in a buffer if its tensor has no data, or has another dtype.
  HostMessage(std::span<const Segment> segments, DType dtype, const FullTensorOf& full,
              BufferPool& buffers);

  Pieces pieces;
  /// Each segment travels from or to this place.
  std::vector<TensorView> places;
  /// These copies go from the tensors to the buffer.
  std::vector<Copy> packing;
};

}  // namespace shardwise
