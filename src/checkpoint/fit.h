#pragma once

#include <vector>

#include "checkpoint/weights.h"

namespace shardwise::checkpoint {

/// Returns the checkpoint's record of each of the engine's tensors, by index; null for those in no
/// group. Throws InvalidInput, with the first difference, if it is of another model or optimizer.
std::vector<const SavedTensor*> require_fit(const Reader& reader, Checkpointable& engine,
                                            const Weights& weights);

/// Collective. Throws InvalidInput on all ranks if a saved tensor is in no pipeline stage.
void require_nothing_left(const Reader& reader, const Weights& weights, Communicator& pp_group,
                          Communicator& world);

}  // namespace shardwise::checkpoint
