#pragma once

#include "rules/base/steps.h"

namespace shardwise {

class Adagrad {
 public:
  static constexpr std::string_view kName = "adagrad";
  static constexpr auto kSettings = std::to_array<Setting>({
      {"lr", 1e-2},
      {"lr_decay", 0},
      {"weight_decay", 0},
      {"initial_accumulator_value", 0},
      {"eps", 1e-10},
      {"maximize", 0, Domain::kFlag},
  });
  static constexpr std::array kState = {"sum"};

  static std::string describe(const Settings& s) { return "Adagrad, " + Decay::describe(s, "L2"); }

  Adagrad(const Settings& s, const StepCounts& counts)
      : decay_(Decay::l2(s)),
        orientation_(orientation(s)),
        rate_(static_cast<float>(s["lr"] /
                                 (1 + static_cast<double>(counts.updates - 1) * s["lr_decay"]))),
        initial_sum_(s.single("initial_accumulator_value")),
        eps_(s.single("eps")),
        first_(counts.updates == 1) {}

  static StateMask state_in_use() { return 0b1; }

  template <class Element>
  SHARDWISE_MATH void apply(Element& e) const {
    const auto weight = e.weight();
    const auto gradient = decay_.add_to(orientation_ * e.gradient(), weight);
    const auto square = gradient * gradient;
    const auto sum = first_ ? initial_sum_ + square : e.state(0) + square;
    e.set_state(0, sum);
    e.set_weight(weight - rate_ * gradient / (sqrt(sum) + eps_));
  }

 private:
  Decay decay_;
  float orientation_;
  float rate_;
  float initial_sum_;
  float eps_;
  bool first_;
};

}  // namespace shardwise
