#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "rules/registry.h"
#include "shardwise/tensor.h"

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

/// Takes a plain optimizer step in one process, on the engine's kernels. It neither clips nor
/// skips. Advances the step counts.
void step_standalone(const RuleKind& kind, std::span<const Hyperparameters> groups,
                     std::span<StandaloneTensor> tensors, int threads);

}  // namespace shardwise
