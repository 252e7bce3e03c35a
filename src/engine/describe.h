#pragma once

#include <string>

#include "engine/context/engine_context.h"
#include "engine/update/updater.h"

namespace shardwise {

/// What will run, as a small table for people.
std::string describe_plan(const EngineContext& context, const Updater& updater,
                          const MemoryUse& memory, const std::vector<std::string>& notes);

}  // namespace shardwise
