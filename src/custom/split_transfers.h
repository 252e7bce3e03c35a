// A custom optimizer sees a split tensor as a whole, on its owner. These move it there and back.
#pragma once

#include <functional>
#include <span>

#include "custom/owned_state.h"

namespace shardwise {

/// Returns the values of a segment of this rank's shard of a bucket.
using ShardValues = std::function<TensorView(std::size_t bucket, const Segment& segment)>;

/// Collective. Fills the `whole` tensors, on each of their owners, for the split ones among the
/// `chosen`. Both lists are indexed by tensor. Without a `dtype`, values travel in the weight's.
void join_on_owners(EngineContext& context, const OwnedState& state,
                    const std::vector<bool>& chosen, const ShardValues& from,
                    std::span<const TensorView> whole, std::optional<DType> dtype);

/// Collective. Gives every rank its slice of the split weights, from their first owners' masters.
void scatter_slices(EngineContext& context, OwnedState& state);

}  // namespace shardwise
