#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <vector>

#include "backend/backend.h"

namespace shardwise {

/// The caller keeps the state of this full tensor.
struct StandaloneTensor {
  std::size_t group = 0;
  TensorView weight;
  TensorView gradient;
  /// Only a 16-bit weight has one.
  TensorView master;
  /// The arrays are in the order of the rule's names. Those that are not in use may be empty.
  std::vector<TensorView> state;
  StepCounts counts;
};

/// This may take the step of one full tensor itself, and returns whether it did.
using OwnStep = std::function<bool(Backend&, const UpdateSpan&)>;

/// Takes a plain optimizer step in one process, on the engine's kernels. It neither clips nor
/// skips. Advances the step counts.
void step_standalone(const RuleKind& kind, std::span<const Hyperparameters> groups,
                     std::span<StandaloneTensor> tensors, int threads,
                     const OwnStep& own_step = {});

}  // namespace shardwise
