#pragma once

#include <vector>

#include "engine/update/updater.h"

namespace shardwise {

/// Collective. An fp32 copy of each floating tensor, by index; of its master, if it has one.
/// Tensors of bytes are left out, as views without an owner.
std::vector<TensorView> full_weights(EngineContext& context, Updater& updater);

}  // namespace shardwise
