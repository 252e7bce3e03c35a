// Gradients travel from the shards to their tensors' owners, and new weights from there to all.
#pragma once

#include <span>

#include "engine/context/engine_context.h"

namespace shardwise {

/// Collective in the shard group. This is start_packed_exchange() for fp32 pieces in host memory.
/// Large ones travel from and to where they lie, so a transfer in flight holds little memory.
[[nodiscard]] Pending start_host_exchange(EngineContext& context, std::span<const Pieces> send,
                                          std::span<const Pieces> receive);

/// Collective. Gives every rank the `chosen` weights of their `owners` in the first shard group, in
/// the order of a forward pass. An owner's small weights share a message. With `overlap_step`, they
/// may still be among the context's pending weights when this returns.
void broadcast_from_owners(EngineContext& context, const std::vector<bool>& chosen,
                           std::span<const int> owners);

}  // namespace shardwise
