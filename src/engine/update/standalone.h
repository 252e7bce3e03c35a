#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "rules/registry.h"
#include "shardwise/tensor.h"

namespace shardwise {

/// A full tensor whose state the caller keeps.
struct StandaloneTensor {
  std::size_t group = 0;
  TensorView weight;
  TensorView gradient;
  /// For a 16-bit weight.
  TensorView master;
  /// In the order of the rule's names. Those that the group does not use may be empty.
  std::vector<TensorView> state;
  StepCounts counts;
};

/// A plain optimizer step in one process, on the engine's kernels. It neither clips nor skips.
/// Advances the step counts.
void step_standalone(const RuleKind& kind, std::span<const Hyperparameters> groups,
                     std::span<StandaloneTensor> tensors, int threads);

}  // namespace shardwise
