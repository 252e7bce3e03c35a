#pragma once

#include "rules/optimizers/adam.h"

namespace shardwise {

/// These are Muon's two passes over the elements. Between them, src/muon has each matrix of the
/// first pass's direction orthogonalized, and gives that to the second in place of the gradient.
class Muon {
 public:
  /// These are the values of "adjust_lr_fn".
  static constexpr double kOriginal = 0;
  static constexpr double kMatchRmsAdamW = 1;
  static constexpr double kSpectralUnclamped = 2;
  /// "flatten" is this, or a flag.
  static constexpr double kByShape = -1;

  static constexpr std::string_view kName = "muon";
  static constexpr auto kSettings = std::to_array<Setting>({
      {"lr", 1e-3},
      {"weight_decay", 0.1},
      {"eps", 1e-7},
      // A group without this runs AdamW, on the settings above and the betas.
      {"use_muon", 1, Domain::kFlag},
      {"beta1", 0.9, Domain::kBelowOne},
      {"beta2", 0.95, Domain::kBelowOne},
      {"momentum", 0.95, Domain::kUpToOne},
      {"nesterov", 1, Domain::kFlag},
      // The rest are for src/muon/matrices.h.
      {"ns_coefficients[0]", 3.4445, Domain::kAnySign},
      {"ns_coefficients[1]", -4.775, Domain::kAnySign},
      {"ns_coefficients[2]", 2.0315, Domain::kAnySign},
      {"ns_steps", 5, Domain::kCount},
      {"ns_gram", 0, Domain::kFlag},
      {"ns_fp32", 0, Domain::kFlag},
      {"adjust_lr_fn", kOriginal, Domain::kAnySign},
      {"adjust_by_last_dims", 0, Domain::kFlag},
      {"flatten", kByShape, Domain::kAnySign},
      {"flatten_up_to_dims", 5, Domain::kCount},
      {"split", 0, Domain::kCounts},
  });
  /// AdamW's arrays have the places that they have in AdamW.
  static constexpr std::array kState = {"exp_avg", "exp_avg_sq", "momentum_buffer"};

  static std::string describe(const Settings& s) {
    if (!s.flag("use_muon")) return AdamW::describe(adamw_settings(s));
    return std::string(s.flag("nesterov") ? "Muon (Nesterov), " : "Muon, ") +
           Decay::describe(s, "decoupled") + (s.flag("ns_gram") ? ", Gram form" : "") +
           (s.flag("ns_fp32") ? ", iterated in fp32" : "");
  }

  static Settings adamw_settings(const Settings& s) {
    Hyperparameters shared;
    for (const char* name : {"lr", "weight_decay", "eps", "beta1", "beta2"}) shared[name] = s[name];
    return {AdamW::kSettings, shared};
  }

  /// This makes the second pass.
  Muon(const Settings& s, const StepCounts& /*counts*/)
      : momentum_(Average::with(s["momentum"])),
        decay_(Decay::decoupled(s, s["lr"])),
        rate_(s.single("lr")),
        nesterov_(s.flag("nesterov")) {
    if (s["ns_steps"] >= kMostSteps) throw InvalidInput("ns_steps must be below 100");
    const double adjust = s["adjust_lr_fn"];
    if (adjust != kOriginal && adjust != kMatchRmsAdamW && adjust != kSpectralUnclamped) {
      throw InvalidInput(
          "adjust_lr_fn must be None, 'original', 'match_rms_adamw' or 'spectral_unclamped'");
    }
    if (const double flatten = s["flatten"]; flatten != kByShape && flatten != 0 && flatten != 1) {
      throw InvalidInput("flatten must be None, True or False");
    }
    // The restart that keeps the Gram form stable has only been placed for this polynomial.
    for (const Setting& setting : kSettings) {
      const bool is_polynomial =
          setting.name.starts_with("ns_coefficients") || setting.name == "ns_steps";
      if (is_polynomial && s.flag("ns_gram") && s[setting.name] != setting.fallback) {
        throw InvalidInput("ns_gram needs the default ns_coefficients and ns_steps");
      }
    }
  }

  /// The first pass advances the momentum, and writes the direction in place of the weight.
  [[nodiscard]] Muon first_pass() const {
    Muon first = *this;
    first.is_first_pass_ = true;
    return first;
  }

  static StateMask state_in_use() { return StateMask().set(kMomentum); }

  template <class Element>
  SHARDWISE_MATH void apply(Element& e) const {
    if (is_first_pass_) {
      const auto momentum = momentum_.advance(e, kMomentum, e.gradient());
      e.set_weight(nesterov_ ? momentum_.blend(momentum, e.gradient()) : momentum);
    } else {
      e.set_weight(decay_.shrink(e.weight()) - rate_ * e.gradient());
    }
  }

 private:
  static constexpr std::size_t kMomentum = 2;
  static constexpr double kMostSteps = 100;

  Average momentum_;
  Decay decay_;
  float rate_;
  bool nesterov_;
  bool is_first_pass_ = false;
};

}  // namespace shardwise
