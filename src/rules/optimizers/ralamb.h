#pragma once

#include <algorithm>

#include "rules/optimizers/radam.h"

namespace shardwise {

/// RAdam with a layer-wise ratio, as published in over9000. The ratio's divisor is the norm of the
/// candidate weights, not of the update: the published results belong to that formula.
class Ralamb {
 public:
  static constexpr std::string_view kName = "ralamb";
  static constexpr auto kSettings = std::to_array<Setting>({
      {"lr", 1e-3},
      {"beta1", 0.9, Domain::kBelowOne},
      {"beta2", 0.999, Domain::kBelowOne},
      {"eps", 1e-8},
      {"weight_decay", 0},
  });
  static constexpr std::array kState = {"exp_avg", "exp_avg_sq"};

  static std::string describe(const Settings& s) {
    return "Ralamb, " + Decay::describe(s, "decoupled");
  }

  Ralamb(const Settings& s, const StepCounts& counts)
      : moments_(s),
        rectified_(s, counts),
        decay_(Decay::decoupled(s, s["lr"])),
        rate_(s.single("lr")) {}

  static StateMask state_in_use() { return 0b11; }
  static bool adapts() { return true; }

  template <class Element>
  SHARDWISE_MATH void measure(Element& e) const {
    moments_.advance(e, e.gradient());
    const auto weight = decay_.shrink(e.weight());
    e.measure(weight, weight - rate_ * rectified_.direction(e));
  }

  static SHARDWISE_MATH double trust_ratio(double weight_norm, double candidate_norm) {
    if (weight_norm == 0 || candidate_norm == 0) return 1;
    return std::min(weight_norm, 10.0) / candidate_norm;
  }

  template <class Element>
  SHARDWISE_MATH void apply(Element& e) const {
    e.set_weight(decay_.shrink(e.weight()) - rate_ * e.trust() * rectified_.direction(e));
  }

 private:
  Moments moments_;
  Rectified rectified_;
  Decay decay_;
  float rate_;
};

}  // namespace shardwise
