#pragma once

#include <array>
#include <cmath>
#include <cstddef>
#include <map>
#include <span>
#include <utility>
#include <vector>

#include "backend/backend.h"

namespace shardwise {

inline std::array<double, 2> roots_of(const NormSums& squares) {
  return {std::sqrt(squares[0].value()), std::sqrt(squares[1].value())};
}

/// This has the coefficients of one step of a built-in rule, for many tensors. The order is
/// include() for each tensor, then set_norms() for those that are adaptive().
class RuleStep {
 public:
  struct Coefficients {
    const AnyRule* rule = nullptr;
    float trust = 1;
  };

  RuleStep(const RuleKind& kind, std::span<const Settings> groups, std::size_t tensors)
      : kind_(kind), groups_(groups), tensors_(tensors), adaptive_(tensors) {}

  /// Call this for a tensor with a gradient. It advances all counts but `steps`, the caller's.
  void include(std::size_t tensor, std::size_t group, StepCounts& counts);

  /// Returns whether each tensor has a trust ratio, which takes its two norms.
  [[nodiscard]] const std::vector<bool>& adaptive() const { return adaptive_; }
  void set_norms(std::size_t tensor, std::array<double, 2> norms);

  [[nodiscard]] Coefficients coefficients(std::size_t tensor) const { return tensors_[tensor]; }

 private:
  struct Prepared {
    AnyRule rule;
    StepCounts after;
  };

  const RuleKind& kind_;
  std::span<const Settings> groups_;
  /// Tensors of one group mostly have the same counts, and then share their rule.
  std::map<std::pair<std::size_t, StepCounts>, Prepared> prepared_;
  std::vector<Coefficients> tensors_;
  std::vector<bool> adaptive_;
};

}  // namespace shardwise
