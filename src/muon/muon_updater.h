#pragma once

#include <span>

#include "engine/update/standalone.h"
#include "engine/update/updater.h"
#include "layout/shape.h"
#include "muon/matrices.h"

namespace shardwise::muon {

/// Runs Muon on the shards, and AdamW for its groups without `use_muon`. Only the matrices to be
/// orthogonalized leave their shards. Owners keep no state, so each step may choose them anew.
UpdaterFactory updater(Orthogonalize orthogonalize);

/// This is step_standalone() for Muon, with each tensor's shape.
void step_standalone(std::span<const Hyperparameters> groups, std::span<StandaloneTensor> tensors,
                     std::span<const Shape> shapes, int threads,
                     const Orthogonalize& orthogonalize);

}  // namespace shardwise::muon
