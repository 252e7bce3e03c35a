#pragma once

#include <map>
#include <optional>
#include <string>

#include "checkpoint/reader.h"

namespace shardwise::checkpoint {

/// Writes the plain model's tensors as one safetensors file, which appears only once it is whole.
/// A tied weight is written under each of its names. With `widen`, bf16 and fp16 tensors become
/// fp32, with their masters' precision where they have masters.
/// If there are `names`, just those tensors are written, each under the name that it maps to.
void export_model(Reader& reader, const Path& file, bool widen,
                  const std::optional<std::map<std::string, std::string>>& names = std::nullopt);

}  // namespace shardwise::checkpoint
