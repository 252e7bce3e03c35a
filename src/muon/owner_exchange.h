#pragma once

#include <compare>
#include <span>

#include "engine/context/engine_context.h"
#include "muon/matrices.h"

namespace shardwise::muon {

/// These ranks share out the matrices of some tensors.
struct Owners {
  /// This is an index into Splits::holders.
  std::size_t holders = 0;
  /// The holders of each slice work by themselves, and their matrices count elements in the slice.
  bool by_slice = false;

  [[nodiscard]] int count(const EngineContext& context) const {
    return by_slice ? context.holder_groups[holders].all->size() : context.dp_group->size();
  }
  auto operator<=>(const Owners&) const = default;
};

/// Collective. Orthogonalizes the matrices that lie in the ranks' `shards`, which are indexed by
/// bucket, in place.
///
/// An owner gathers its matrix from its own copy, since replicas hold the same values, and
/// scatters the result back. Each replica then broadcasts what it has got. While one batch is
/// worked on, the next is on its way to the owners, and the last on its way back.
void orthogonalize_on_owners(EngineContext& context, Owners owners, std::span<const Batch> batches,
                             std::span<const TensorView> shards, DType dtype,
                             const Orthogonalize& orthogonalize);

}  // namespace shardwise::muon
