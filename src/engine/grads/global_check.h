#pragma once

#include <vector>

#include "engine/context/engine_context.h"

namespace shardwise {

struct GlobalCheck {
  /// One sum of squares per gradient.
  std::vector<double> squares;
  std::vector<bool> present;
};

/// The check phase: one exchange settles the norms, overflow, and which tensors got a gradient.
/// There are `gradients` of them, and this rank's `squares` belong to the one numbered `mine`.
GlobalCheck check_globally(const EngineContext& context, const ExactSum& squares, int mine, int gradients,
                           const std::vector<bool>& present);

}  // namespace shardwise
