#pragma once

#include <vector>

#include "engine/update/updater.h"

namespace shardwise {

/// Runs several optimizers on one gradient, each on the groups that the Partition gives it.
/// Throws InvalidInput if one of them compresses.
UpdaterFactory list_updater(std::vector<UpdaterFactory> members);

}  // namespace shardwise
