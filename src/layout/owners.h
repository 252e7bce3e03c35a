#pragma once

#include <compare>
#include <cstdint>
#include <span>
#include <vector>

#include "layout/shape.h"

namespace shardwise {

/// Gives each tensor one owner, and adds its size to that owner's entry of `loads`.
///
/// An optimizer's state and time need not be proportional to size: a factored moment is far
/// smaller, a preconditioner far larger. But they are equal for equal shapes, so each shape is
/// dealt out evenly, and only what is left over goes by size, to the owners that have least.
/// Vectors weigh little by size but much beside factored moments, so those left over even out the
/// sum of the sides instead, while loads stay within one largest tensor of each other.
std::vector<int> assign_owners(std::span<const Shape> shapes, std::vector<std::int64_t>& loads);

/// This is what a tensor costs its owner: the work of a step, in any unit, and bytes of memory.
struct TensorCost {
  std::int64_t work = 0;
  std::int64_t bytes = 0;

  auto operator<=>(const TensorCost&) const = default;
};

/// Returns the most work that one of `count` owners has, and the most bytes.
TensorCost highest_cost(std::span<const int> owners, std::span<const TensorCost> costs, int count);

/// Moves and swaps tensors to relieve the owner with the most work. No owner gets over a tenth more
/// bytes than the fullest had. Unless that saves a twentieth of the work, `owners` stay as given.
std::vector<int> balance_owners(std::span<const int> owners, std::span<const TensorCost> costs,
                                int count);

}  // namespace shardwise
