#pragma once

#include <vector>

#include "engine/update/updater.h"

namespace shardwise {

/// Collective. Returns an fp32 copy of each floating tensor or its master, by index. Tensors of
/// bytes are left out, as views without an owner.
std::vector<TensorView> full_weights(EngineContext& context, Updater& updater);

}  // namespace shardwise
