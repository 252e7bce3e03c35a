#pragma once

#include <algorithm>

#include "rules/base/steps.h"

namespace shardwise {

/// LAMB in timm's form, with the bias correction inside the trust ratio.
class Lamb {
 public:
  static constexpr std::string_view kName = "lamb";
  static constexpr auto kSettings = std::to_array<Setting>({
      {"lr", 1e-3},
      {"beta1", 0.9, Domain::kBelowOne},
      {"beta2", 0.999, Domain::kBelowOne},
      {"eps", 1e-6},
      {"weight_decay", 1e-2},
      {"decay_reference_lr", 0},
      {"bias_correction", 1, Domain::kFlag},
      {"grad_averaging", 1, Domain::kFlag},
      {"trust_clip", 0, Domain::kFlag},
      {"always_adapt", 0, Domain::kFlag},
      {"decoupled_decay", 0, Domain::kFlag},
  });
  static constexpr std::array kState = {"exp_avg", "exp_avg_sq"};

  static std::string describe(const Settings& s) {
    return "LAMB, " + Decay::describe(s, s.flag("decoupled_decay") ? "decoupled" : "trust-scaled") +
           (Lamb(s, {1}).adapts() ? "" : ", so no trust ratio (see always_adapt)");
  }

  Lamb(const Settings& s, const StepCounts& counts)
      : moments_(s),
        decay_(s.flag("decoupled_decay") ? Decay::decoupled(s, decay_rate(s)) : Decay::l2(s)),
        rate_(s.single("lr")),
        eps_(s.single("eps")),
        adapts_(s["weight_decay"] != 0 || s.flag("always_adapt")),
        trust_clip_(s.flag("trust_clip")) {
    if (!s.flag("grad_averaging")) moments_.mean.take = 1;
    if (s.flag("bias_correction")) {
      mean_correction_ = static_cast<float>(1 / warmed_up(s["beta1"], counts));
      root_correction_ = static_cast<float>(1 / std::sqrt(warmed_up(s["beta2"], counts)));
    }
  }

  static StateMask state_in_use() { return 0b11; }
  [[nodiscard]] bool adapts() const { return adapts_; }

  template <class Element>
  SHARDWISE_MATH void measure(Element& e) const {
    moments_.advance(e, e.gradient());
    e.measure(decay_.shrink(e.weight()), direction(e));
  }

  [[nodiscard]] SHARDWISE_MATH double trust_ratio(double weight_norm, double direction_norm) const {
    if (weight_norm == 0 || direction_norm == 0) return 1;
    const double ratio = weight_norm / direction_norm;
    return trust_clip_ ? std::min(ratio, 1.0) : ratio;
  }

  template <class Element>
  SHARDWISE_MATH void apply(Element& e) const {
    if (!adapts_) moments_.advance(e, e.gradient());
    e.set_weight(decay_.shrink(e.weight()) - rate_ * e.trust() * direction(e));
  }

 private:
  // Both passes compute this. Keeping it needs an array, and is no faster even in the cache.
  template <class Element>
  SHARDWISE_MATH auto direction(const Element& e) const {
    const auto denominator = sqrt(e.state(Moments::kSquare)) * root_correction_ + eps_;
    return decay_.add_to(e.state(Moments::kMean) * mean_correction_ / denominator, e.weight());
  }

  Moments moments_;
  Decay decay_;
  float rate_;
  float eps_;
  float mean_correction_ = 1;
  float root_correction_ = 1;
  bool adapts_;
  bool trust_clip_;
};

}  // namespace shardwise
