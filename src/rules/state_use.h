// This finds the state arrays that a rule touches, so that a store on disk moves no others.
#pragma once

#include <cstdint>
#include <variant>

#include "rules/compressed_passes.h"
#include "rules/registry.h"

namespace shardwise {

using RuleOrPass = std::variant<const AnyRule*, const AnyPass*>;

/// A phase is the function of a rule that a kernel runs: measure(), trust_ratio(), apply() or
/// candidate().
enum class Phase : std::uint8_t { kMeasure, kTrust, kApply, kMaximum };

struct StateUse {
  /// These arrays are read or written.
  StateMask touched = {};
  StateMask written = {};
  /// Touching the weight touches its master too.
  bool touches_weight = false;
  bool writes_weight = false;

  static StateUse everything() { return {StateMask().set(), StateMask().set(), true, true}; }

  /// Returns the use of work that is no rule's and changes one array.
  static StateUse updating(std::size_t array) {
    return {StateMask().set(array), StateMask().set(array)};
  }

  StateUse& operator|=(const StateUse& more) {
    touched |= more.touched;
    written |= more.written;
    touches_weight |= more.touches_weight;
    writes_weight |= more.writes_weight;
    return *this;
  }
};

/// The result is exact, since the maths cannot branch on the value of an element.
StateUse state_use(RuleOrPass rule, Phase phase);

/// Calls `work` with the rule as its own type.
template <class Work>
void with_known_rule(RuleOrPass rule, const Work& work) {
  std::visit([&](const auto* any) { std::visit(work, *any); }, rule);
}

}  // namespace shardwise
