// Rules are composed of these small named steps.
#pragma once

#include <cmath>
#include <string>

#include "rules/base/rule.h"
#include "shardwise/error.h"

namespace shardwise {

/// A running average in one state array.
struct Average {
  float keep = 0;
  float take = 1;

  static Average with(double beta) {
    return {static_cast<float>(beta), static_cast<float>(1 - beta)};
  }

  template <class Number>
  SHARDWISE_MATH Number blend(const Number& average, const Number& sample) const {
    return keep * average + take * sample;
  }

  template <class Element, class Number>
  SHARDWISE_MATH Number advance(Element& e, std::size_t state, const Number& sample) const {
    const Number average = blend(e.state(state), sample);
    e.set_state(state, average);
    return average;
  }
};

/// Returns how much of its weight a running average that started at zero has gathered.
inline double warmed_up(double beta, const StepCounts& counts) {
  return 1 - std::pow(beta, static_cast<double>(counts.updates));
}

/// Adam's two moments, in state arrays 0 and 1.
struct Moments {
  static constexpr std::size_t kMean = 0;
  static constexpr std::size_t kSquare = 1;

  Average mean;
  Average square;

  explicit Moments(const Settings& s)
      : mean(Average::with(s["beta1"])), square(Average::with(s["beta2"])) {}

  template <class Element, class Number>
  SHARDWISE_MATH void advance(Element& e, const Number& gradient) const {
    mean.advance(e, kMean, gradient);
    square.advance(e, kSquare, gradient * gradient);
  }
};

/// Weight decay: either a term added to a direction (L2), or a shrinking of the weight (decoupled).
struct Decay {
  float added = 0;
  float kept = 1;

  static Decay l2(const Settings& s) { return {.added = s.single("weight_decay")}; }

  static Decay decoupled(const Settings& s, double rate) {
    return {.kept = static_cast<float>(1 - rate * s["weight_decay"])};
  }

  static Decay of(const Settings& s, bool is_decoupled) {
    return is_decoupled ? decoupled(s, s["lr"]) : l2(s);
  }

  static std::string describe(const Settings& s, std::string_view kind) {
    return s["weight_decay"] == 0 ? "no weight decay" : std::string(kind) + " weight decay";
  }

  template <class Number>
  SHARDWISE_MATH Number add_to(const Number& direction, const Number& weight) const {
    return added == 0 ? direction : direction + added * weight;
  }

  template <class Number>
  SHARDWISE_MATH Number shrink(const Number& weight) const {
    return kept * weight;
  }
};

/// Returns the rate of decoupled decay. With a reference rate it falls with the square of the
/// learning rate, which timm calls corrected weight decay.
inline double decay_rate(const Settings& s) {
  const double reference = s["decay_reference_lr"];
  return reference == 0 ? s["lr"] : s["lr"] * s["lr"] / reference;
}

/// Returns -1 if the loss is to be maximised, and otherwise 1.
inline float orientation(const Settings& s) { return s.flag("maximize") ? -1.0F : 1.0F; }

/// Heavy-ball or Nesterov momentum, in state array 0.
struct Momentum {
  Average buffer;
  float factor;
  bool nesterov;

  Momentum(const Settings& s, const StepCounts& counts)
      : factor(s.single("momentum")), nesterov(s.flag("nesterov")) {
    if (nesterov && (factor == 0 || s["dampening"] != 0)) {
      throw InvalidInput("nesterov needs a momentum above 0 and a dampening of 0");
    }
    // The first direction enters undamped.
    if (counts.updates > 1) buffer = {factor, static_cast<float>(1 - s["dampening"])};
  }

  [[nodiscard]] StateMask state_in_use() const { return factor == 0 ? 0b0 : 0b1; }

  template <class Element, class Number>
  SHARDWISE_MATH Number advance(Element& e, const Number& direction) const {
    if (factor == 0) return direction;
    const Number velocity = buffer.advance(e, 0, direction);
    return nesterov ? direction + factor * velocity : velocity;
  }
};

}  // namespace shardwise
