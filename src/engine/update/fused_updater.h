#pragma once

#include <string_view>

#include "engine/update/updater.h"

namespace shardwise {

/// Runs a built-in rule on the shards, where they lie.
UpdaterFactory fused_updater(std::string_view rule);

}  // namespace shardwise
