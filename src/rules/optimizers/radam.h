#pragma once

#include "rules/base/steps.h"

namespace shardwise {

/// Adam's direction, damped while the second moment has seen too few gradients to be trusted, and
/// plain momentum for the first few steps.
class Rectified {
 public:
  Rectified(const Settings& s, const StepCounts& counts) : eps_(s.single("eps")) {
    const double gathered = warmed_up(s["beta2"], counts);
    const double longest = 2 / (1 - s["beta2"]) - 1;
    const double length =
        longest - 2 * static_cast<double>(counts.updates) * (1 - gathered) / gathered;
    adaptive_ = length > 5;
    double factor = 1 / warmed_up(s["beta1"], counts);
    if (adaptive_) {
      factor *= std::sqrt(gathered * (length - 4) * (length - 2) * longest /
                          ((longest - 4) * (longest - 2) * length));
    }
    factor_ = static_cast<float>(factor);
  }

  template <class Element>
  SHARDWISE_MATH auto direction(const Element& e) const {
    const auto mean = factor_ * e.state(Moments::kMean);
    return adaptive_ ? mean / (sqrt(e.state(Moments::kSquare)) + eps_) : mean;
  }

 private:
  float factor_;
  float eps_;
  bool adaptive_;
};

class RAdam {
 public:
  static constexpr std::string_view kName = "radam";
  static constexpr auto kSettings = std::to_array<Setting>({
      {"lr", 1e-3},
      {"beta1", 0.9, Domain::kBelowOne},
      {"beta2", 0.999, Domain::kBelowOne},
      {"eps", 1e-8},
      {"weight_decay", 0},
      {"decoupled_weight_decay", 0, Domain::kFlag},
      {"maximize", 0, Domain::kFlag},
  });
  static constexpr std::array kState = {"exp_avg", "exp_avg_sq"};

  static std::string describe(const Settings& s) {
    return "RAdam, " + Decay::describe(s, s.flag("decoupled_weight_decay") ? "decoupled" : "L2");
  }

  RAdam(const Settings& s, const StepCounts& counts)
      : moments_(s),
        rectified_(s, counts),
        decay_(Decay::of(s, s.flag("decoupled_weight_decay"))),
        orientation_(orientation(s)),
        rate_(s.single("lr")) {}

  static StateMask state_in_use() { return 0b11; }

  template <class Element>
  SHARDWISE_MATH void apply(Element& e) const {
    const auto weight = e.weight();
    moments_.advance(e, decay_.add_to(orientation_ * e.gradient(), weight));
    e.set_weight(decay_.shrink(weight) - rate_ * rectified_.direction(e));
  }

 private:
  Moments moments_;
  Rectified rectified_;
  Decay decay_;
  float orientation_;
  float rate_;
};

}  // namespace shardwise
