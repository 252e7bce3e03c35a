#pragma once

#include "rules/base/steps.h"

namespace shardwise {

class Sgd {
 public:
  static constexpr std::string_view kName = "sgd";
  static constexpr auto kSettings = std::to_array<Setting>({
      {"lr", 1e-3},
      {"momentum", 0},
      {"dampening", 0},
      {"weight_decay", 0},
      {"nesterov", 0, Domain::kFlag},
      {"maximize", 0, Domain::kFlag},
  });
  static constexpr std::array kState = {"momentum_buffer"};

  static std::string describe(const Settings& s) { return "SGD, " + Decay::describe(s, "L2"); }

  Sgd(const Settings& s, const StepCounts& counts)
      : momentum_(s, counts),
        decay_(Decay::l2(s)),
        orientation_(orientation(s)),
        rate_(s.single("lr")) {}

  [[nodiscard]] StateMask state_in_use() const { return momentum_.state_in_use(); }

  template <class Element>
  SHARDWISE_MATH void apply(Element& e) const {
    const auto weight = e.weight();
    const auto direction = decay_.add_to(orientation_ * e.gradient(), weight);
    e.set_weight(weight - rate_ * momentum_.advance(e, direction));
  }

 private:
  Momentum momentum_;
  Decay decay_;
  float orientation_;
  float rate_;
};

}  // namespace shardwise
