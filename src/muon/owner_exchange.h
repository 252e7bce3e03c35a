#pragma once

#include <span>

#include "engine/context/engine_context.h"
#include "muon/matrices.h"

namespace shardwise::muon {

/// Collective. Orthogonalizes the matrices that lie in the ranks' `shards`, which are indexed by
/// bucket, in place.
///
/// An owner gathers its matrix from its own shard group, since replicas hold the same values, and
/// scatters the result back. Each replica then broadcasts what it has got. While one batch is
/// worked on, the next is on its way to the owners, and the last on its way back.
void orthogonalize_on_owners(EngineContext& context, std::span<const Batch> batches,
                             std::span<const TensorView> shards, DType dtype,
                             const Orthogonalize& orthogonalize);

}  // namespace shardwise::muon
