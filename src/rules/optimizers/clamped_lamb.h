#pragma once

#include <algorithm>

#include "rules/base/steps.h"

namespace shardwise {

/// LAMB with a clamped trust ratio for every tensor, and the bias correction outside that ratio,
/// where it acts as a warm-up. Rates tuned for this form do not suit `Lamb`.
class ClampedLamb {
 public:
  static constexpr std::string_view kName = "clampedlamb";
  static constexpr auto kSettings = std::to_array<Setting>({
      {"lr", 1e-3},
      {"beta1", 0.9, Domain::kBelowOne},
      {"beta2", 0.999, Domain::kBelowOne},
      {"eps", 1e-8},
      {"weight_decay", 0},
      {"min_coeff", 0.01},
      {"max_coeff", 10},
      {"bias_correction", 1, Domain::kFlag},
      {"eps_inside_sqrt", 0, Domain::kFlag},
  });
  static constexpr std::array kState = {"exp_avg", "exp_avg_sq"};

  static std::string describe(const Settings& s) {
    return "LAMB with a clamped trust ratio, " + Decay::describe(s, "trust-scaled");
  }

  ClampedLamb(const Settings& s, const StepCounts& counts)
      : moments_(s),
        decay_(Decay::l2(s)),
        rate_(static_cast<float>(s["lr"] * correction(s, counts))),
        least_trust_(s["min_coeff"]),
        most_trust_(s["max_coeff"]) {
    if (least_trust_ > most_trust_) throw InvalidInput("min_coeff is above max_coeff");
    (s.flag("eps_inside_sqrt") ? inner_eps_ : outer_eps_) = s.single("eps");
  }

  static StateMask state_in_use() { return 0b11; }
  static bool adapts() { return true; }

  template <class Element>
  SHARDWISE_MATH void measure(Element& e) const {
    moments_.advance(e, e.gradient());
    e.measure(e.weight(), direction(e));
  }

  [[nodiscard]] SHARDWISE_MATH double trust_ratio(double weight_norm, double direction_norm) const {
    if (weight_norm == 0 || direction_norm == 0) return 1;
    return std::clamp(weight_norm / direction_norm, least_trust_, most_trust_);
  }

  template <class Element>
  SHARDWISE_MATH void apply(Element& e) const {
    e.set_weight(e.weight() - rate_ * e.trust() * direction(e));
  }

 private:
  static double correction(const Settings& s, const StepCounts& counts) {
    if (!s.flag("bias_correction")) return 1;
    return std::sqrt(warmed_up(s["beta2"], counts)) / warmed_up(s["beta1"], counts);
  }

  template <class Element>
  SHARDWISE_MATH auto direction(const Element& e) const {
    const auto denominator = sqrt(e.state(Moments::kSquare) + inner_eps_) + outer_eps_;
    return decay_.add_to(e.state(Moments::kMean) / denominator, e.weight());
  }

  Moments moments_;
  Decay decay_;
  float rate_;
  float inner_eps_ = 0;
  float outer_eps_ = 0;
  double least_trust_;
  double most_trust_;
};

}  // namespace shardwise
