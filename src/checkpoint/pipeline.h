// All pipeline stages save one checkpoint. Its manifest does not tell where the model was cut.
#pragma once

#include <string>
#include <vector>

#include "checkpoint/format/file.h"
#include "checkpoint/format/manifest.h"

namespace shardwise::checkpoint {

/// Adds `share`'s files and arrays to `all`.
void append(Contents& all, Contents share);

/// Merges the pipeline stages' own manifests, whose parts are in `folder`. Throws InvalidInput if
/// two of them have different tensors of one name.
Manifest join_pp_stages(const Path& folder, const std::vector<std::string>& texts);

}  // namespace shardwise::checkpoint
