#pragma once

#include <string_view>

#include "engine/update/updater.h"

namespace shardwise {

/// The updater of the built-in rule of this name, compressed or not.
UpdaterFactory built_in_updater(std::string_view rule);

}  // namespace shardwise
