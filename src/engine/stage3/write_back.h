#pragma once

#include <cstddef>
#include <optional>
#include <vector>

#include "engine/context/engine_context.h"

namespace shardwise {

/// This is what one rank has of a unit whose edits are to go into the shards.
struct UnitEdits {
  std::size_t unit = 0;
  /// This is empty if the unit is not in memory here.
  FullTensors full = {};
  /// These are positions among the unit's tensors.
  std::vector<std::size_t> edited = {};
};

struct WriteBack {
  /// The tensors at these positions were dealt with.
  std::vector<std::size_t> positions;
  bool was_on_all_ranks = true;
};

/// Collective. Writes edits to the shards and to every rank's `full` tensors.
///
/// With an `only_rank`, just the tensors that this rank has edited count. They get its values if it
/// is rank 0, and else those that they had. Without one, all ranks' edits are merged, as if one
/// process had made them all: each element gets the value of the first rank that changed it.
WriteBack write_back(EngineContext& context, const UnitEdits& edits, std::optional<int> only_rank);

}  // namespace shardwise
