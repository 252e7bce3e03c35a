// One checkpoint for all stages of a pipeline. Its manifest does not tell where the model was cut.
#pragma once

#include <string>
#include <vector>

#include "checkpoint/format/file.h"
#include "checkpoint/format/manifest.h"

namespace shardwise::checkpoint {

/// Adds `share`'s files and arrays to `whole`.
void append(Contents& whole, Contents share);

/// From the text of each stage's own manifest, whose parts are in `folder`. Throws InvalidInput if
/// two stages have different tensors of one name.
Manifest join_pp_stages(const Path& folder, const std::vector<std::string>& texts);

}  // namespace shardwise::checkpoint
