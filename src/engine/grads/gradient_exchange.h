#pragma once

#include <span>
#include <vector>

#include "engine/context/engine_context.h"
#include "engine/grads/bucket_sum.h"

namespace shardwise {

/// Once `transfer` is done, these are the other ranks' gradients for this rank's share of a bucket.
struct IncomingGradients {
  Pending transfer;
  /// These are indexed by rank, and then by the share's segments. This rank has none.
  std::vector<std::vector<TensorView>> terms;
};

/// Collective. Starts to send every other rank its share of this rank's `gradients`, as `wire`.
IncomingGradients exchange_gradients(EngineContext& context, Communicator& ranks,
                                     const Bucket& bucket, DType wire,
                                     std::span<const Gradient> gradients);

/// Returns the copies from `gradients` to `into`, which holds just `range` of the bucket.
std::vector<Copy> packing(const Bucket& bucket, Range range, std::span<const Gradient> gradients,
                          const TensorView& into);

}  // namespace shardwise
