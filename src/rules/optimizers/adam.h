#pragma once

#include "rules/base/steps.h"

namespace shardwise {

constexpr auto adam_settings(double weight_decay, bool decoupled) {
  return std::to_array<Setting>({
      {"lr", 1e-3},
      {"beta1", 0.9, Domain::kBelowOne},
      {"beta2", 0.999, Domain::kBelowOne},
      {"eps", 1e-8},
      {"weight_decay", weight_decay},
      {"decoupled_weight_decay", decoupled ? 1.0 : 0.0, Domain::kFlag},
      {"bias_correction", 1, Domain::kFlag},
      {"amsgrad", 0, Domain::kFlag},
      {"maximize", 0, Domain::kFlag},
  });
}

class Adam {
 public:
  static constexpr std::string_view kName = "adam";
  static constexpr auto kSettings = adam_settings(0, false);
  static constexpr std::array kState = {"exp_avg", "exp_avg_sq", "max_exp_avg_sq"};

  static std::string describe(const Settings& s) {
    const bool decoupled = s.flag("decoupled_weight_decay");
    return std::string(decoupled ? "AdamW" : "Adam") + (s.flag("amsgrad") ? " (AMSGrad), " : ", ") +
           Decay::describe(s, decoupled ? "decoupled" : "L2") +
           (s.flag("bias_correction") ? "" : ", no bias correction");
  }

  Adam(const Settings& s, const StepCounts& counts)
      : moments_(s),
        decay_(Decay::of(s, s.flag("decoupled_weight_decay"))),
        orientation_(orientation(s)),
        rate_(static_cast<float>(s["lr"] / bias(s, "beta1", counts))),
        root_correction_(static_cast<float>(1 / std::sqrt(bias(s, "beta2", counts)))),
        eps_(s.single("eps")),
        amsgrad_(s.flag("amsgrad")) {}

  [[nodiscard]] StateMask state_in_use() const { return amsgrad_ ? 0b111 : 0b011; }

  template <class Element>
  SHARDWISE_MATH void apply(Element& e) const {
    const auto weight = e.weight();
    moments_.advance(e, decay_.add_to(orientation_ * e.gradient(), weight));
    auto square = e.state(Moments::kSquare);
    if (amsgrad_) {
      square = max(square, e.state(kLargestSquare));
      e.set_state(kLargestSquare, square);
    }
    const auto denominator = sqrt(square) * root_correction_ + eps_;
    e.set_weight(decay_.shrink(weight) - rate_ * e.state(Moments::kMean) / denominator);
  }

 private:
  static constexpr std::size_t kLargestSquare = 2;

  static double bias(const Settings& s, std::string_view beta, const StepCounts& counts) {
    return s.flag("bias_correction") ? warmed_up(s[beta], counts) : 1;
  }

  Moments moments_;
  Decay decay_;
  float orientation_;
  float rate_;
  float root_correction_;
  float eps_;
  bool amsgrad_;
};

/// Adam with other defaults.
class AdamW : public Adam {
 public:
  static constexpr std::string_view kName = "adamw";
  static constexpr auto kSettings = adam_settings(1e-2, true);

  using Adam::Adam;
};

}  // namespace shardwise
