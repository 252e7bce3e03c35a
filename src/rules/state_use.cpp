#include "rules/state_use.h"

namespace shardwise {
namespace {

/// This number has every operation and no value.
struct Unknown {
  Unknown(float /*value*/ = 0) {}  // NOLINT(google-explicit-constructor)
};

Unknown operator+(Unknown /*a*/, Unknown /*b*/) { return {}; }
Unknown operator-(Unknown /*a*/, Unknown /*b*/) { return {}; }
Unknown operator*(Unknown /*a*/, Unknown /*b*/) { return {}; }
Unknown operator/(Unknown /*a*/, Unknown /*b*/) { return {}; }
Unknown min(Unknown /*a*/, Unknown /*b*/) { return {}; }
Unknown max(Unknown /*a*/, Unknown /*b*/) { return {}; }
Unknown sqrt(Unknown /*a*/) { return {}; }
Unknown sign(Unknown /*a*/) { return {}; }

/// This element (see rules/base/rule.h) only records which arrays a rule touches.
struct Tracer {
  StateUse& use;

  static Unknown gradient() { return {}; }
  static Unknown weight() { return {}; }
  static float trust() { return 1; }
  static void set_weight(Unknown /*value*/) {}
  static void set_gradient(Unknown /*value*/) {}
  static void measure(Unknown /*first*/, Unknown /*second*/) {}

  [[nodiscard]] Unknown state(std::size_t index) const {
    use.touched.set(index);
    return {};
  }
  void set_state(std::size_t index, Unknown /*value*/) { use |= StateUse::updating(index); }
};

}  // namespace

StateUse state_use(RuleOrPass rule, Phase phase) {
  StateUse use{.touches_weight = true};
  Tracer tracer{use};
  with_known_rule(rule, [&](const auto& known) {
    if constexpr (requires { known.measure(tracer); }) {
      if (phase == Phase::kMeasure) known.measure(tracer);
    }
    if constexpr (requires { known.candidate(tracer); }) {
      if (phase == Phase::kMaximum) known.candidate(tracer);
    }
    if constexpr (requires { known.apply(tracer); }) {
      use.writes_weight = phase == Phase::kApply;
      if (phase == Phase::kApply) known.apply(tracer);
    }
  });
  return use;
}

}  // namespace shardwise
