#pragma once

#include "rules/base/steps.h"

namespace shardwise {

class Lion {
 public:
  static constexpr std::string_view kName = "lion";
  static constexpr auto kSettings = std::to_array<Setting>({
      {"lr", 1e-4},
      {"beta1", 0.9, Domain::kBelowOne},
      {"beta2", 0.99, Domain::kBelowOne},
      {"weight_decay", 0},
      {"decay_reference_lr", 0},
      {"maximize", 0, Domain::kFlag},
  });
  static constexpr std::array kState = {"exp_avg"};

  static std::string describe(const Settings& s) {
    return "Lion, " + Decay::describe(s, "decoupled");
  }

  Lion(const Settings& s, const StepCounts& /*counts*/)
      : vote_(Average::with(s["beta1"])),
        memory_(Average::with(s["beta2"])),
        decay_(Decay::decoupled(s, decay_rate(s))),
        orientation_(orientation(s)),
        rate_(s.single("lr")) {}

  static StateMask state_in_use() { return 0b1; }

  template <class Element>
  SHARDWISE_MATH void apply(Element& e) const {
    const auto gradient = orientation_ * e.gradient();
    e.set_weight(decay_.shrink(e.weight()) - rate_ * sign(vote_.blend(e.state(0), gradient)));
    memory_.advance(e, 0, gradient);
  }

 private:
  Average vote_;
  Average memory_;
  Decay decay_;
  float orientation_;
  float rate_;
};

}  // namespace shardwise
