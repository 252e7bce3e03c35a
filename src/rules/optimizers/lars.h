#pragma once

#include "rules/base/steps.h"

namespace shardwise {

/// LARS in timm's form, with the learning rate outside the momentum.
class Lars {
 public:
  static constexpr std::string_view kName = "lars";
  static constexpr auto kSettings = std::to_array<Setting>({
      {"lr", 1},
      {"momentum", 0},
      {"dampening", 0},
      {"weight_decay", 0},
      {"nesterov", 0, Domain::kFlag},
      {"trust_coeff", 1e-3},
      {"eps", 1e-8},
      {"trust_clip", 0, Domain::kFlag},
      {"always_adapt", 0, Domain::kFlag},
  });
  static constexpr std::array kState = {"momentum_buffer"};

  static std::string describe(const Settings& s) {
    return "LARS, " + Decay::describe(s, "L2") +
           (Lars(s, {1}).adapts() ? "" : ", so no trust ratio (see always_adapt)");
  }

  Lars(const Settings& s, const StepCounts& counts)
      : momentum_(s, counts),
        decay_(Decay::l2(s)),
        rate_(s.single("lr")),
        trust_coeff_(s["trust_coeff"]),
        eps_(s["eps"]),
        adapts_(s["weight_decay"] != 0 || s.flag("always_adapt")),
        trust_clip_(s.flag("trust_clip")) {}

  [[nodiscard]] StateMask state_in_use() const { return momentum_.state_in_use(); }
  [[nodiscard]] bool adapts() const { return adapts_; }

  template <class Element>
  SHARDWISE_MATH void measure(Element& e) const {
    e.measure(e.weight(), e.gradient());
  }

  [[nodiscard]] SHARDWISE_MATH double trust_ratio(double weight_norm, double gradient_norm) const {
    double ratio = 1;
    if (weight_norm > 0 && gradient_norm > 0) {
      ratio = trust_coeff_ * weight_norm / (gradient_norm + decay_.added * weight_norm + eps_);
    }
    if (!trust_clip_) return ratio;
    return ratio >= rate_ ? 1 : ratio / rate_;
  }

  template <class Element>
  SHARDWISE_MATH void apply(Element& e) const {
    const auto weight = e.weight();
    const auto direction = e.trust() * decay_.add_to(e.gradient(), weight);
    e.set_weight(weight - rate_ * momentum_.advance(e, direction));
  }

 private:
  Momentum momentum_;
  Decay decay_;
  float rate_;
  double trust_coeff_;
  double eps_;
  bool adapts_;
  bool trust_clip_;
};

}  // namespace shardwise
