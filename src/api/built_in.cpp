#include "api/built_in.h"

#include "compress/kinds.h"
#include "engine/update/fused_updater.h"

namespace shardwise {

UpdaterFactory built_in_updater(std::string_view rule) {
  const CompressedKind* compressed = CompressedKind::find(rule);
  return compressed != nullptr ? compressed->factory() : fused_updater(rule);
}

}  // namespace shardwise
