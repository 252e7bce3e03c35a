#pragma once

#include <cstddef>
#include <map>
#include <span>
#include <utility>
#include <vector>

#include "backend/backend.h"

namespace shardwise {

/// This has the coefficients of one step of a built-in rule, for many tensors.
class RuleStep {
 public:
  RuleStep(const RuleKind& kind, std::span<const Settings> groups, std::size_t tensors)
      : kind_(kind), groups_(groups), rules_(tensors), adaptive_(tensors) {}

  /// Call this for a tensor with a gradient. It advances all counts but `steps`, the caller's.
  void include(std::size_t tensor, std::size_t group, StepCounts& counts);

  /// Returns whether each tensor has a trust ratio, which takes its two norms.
  [[nodiscard]] const std::vector<bool>& adaptive() const { return adaptive_; }

  [[nodiscard]] const AnyRule* rule(std::size_t tensor) const { return rules_[tensor]; }

 private:
  struct Prepared {
    AnyRule rule;
    StepCounts after;
  };

  const RuleKind& kind_;
  std::span<const Settings> groups_;
  /// Tensors of one group mostly have the same counts, and then share their rule.
  std::map<std::pair<std::size_t, StepCounts>, Prepared> prepared_;
  std::vector<const AnyRule*> rules_;
  std::vector<bool> adaptive_;
};

}  // namespace shardwise
