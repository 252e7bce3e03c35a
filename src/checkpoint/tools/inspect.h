#pragma once

#include <string>

#include "checkpoint/reader.h"

namespace shardwise::checkpoint {

/// Returns what a checkpoint holds and how large that is, for people.
std::string summary(const Reader& reader);

/// Returns one line for each of the model's tensors.
std::string tensor_list(const Reader& reader);

}  // namespace shardwise::checkpoint
