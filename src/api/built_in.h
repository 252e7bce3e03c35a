#pragma once

#include <string_view>

#include "compress/kinds.h"
#include "engine/update/fused_updater.h"

namespace shardwise {

/// Returns the updater of the built-in rule of this name, compressed or not.
inline UpdaterFactory built_in_updater(std::string_view rule) {
  const CompressedKind* kind = CompressedKind::find(rule);
  if (kind == nullptr) return fused_updater(rule);
  return {
      .make = [kind](EngineContext& context, std::size_t) { return kind->make(context, *kind); },
      .compresses = true};
}

}  // namespace shardwise
