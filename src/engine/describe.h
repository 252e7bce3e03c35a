#pragma once

#include <string>

#include "engine/context/engine_context.h"
#include "engine/update/updater.h"

namespace shardwise {

/// Returns a small table that tells the user what will run.
std::string describe_plan(const EngineContext& context, Updater& updater, const MemoryUse& memory,
                          const std::vector<std::string>& notes);

}  // namespace shardwise
