#include <algorithm>
#include <cmath>

#include "compress/compressed_updater.h"
#include "util/lists.h"

namespace shardwise {
namespace {

/// This is LAMB until the variance is frozen. From then on each tensor keeps its average trust
/// ratio, times a factor that follows how far the true variance has moved from the frozen one.
class OneBitLamb final : public CompressedUpdater {
 public:
  OneBitLamb(EngineContext& context, const CompressedKind& kind)
      : CompressedUpdater(context, kind, Joining::kWholeModel) {}

 private:
  double& coefficient(std::size_t tensor) { return number_of(tensor, "coefficient"); }
  double& factor(std::size_t tensor) { return number_of(tensor, "factor", 1); }
  double& scaling(std::size_t tensor) { return number_of(tensor, "scaling", 1); }

  void exact_step(const PassDriver& present, StepReport& report) override {
    const auto norms = present.norms([&](std::size_t t) { return passes::LambWarmUp{adam(t)}; });
    descend(present, report, [&](std::size_t tensor) {
      const Settings& s = settings_of(tensor);
      const auto [weight, direction] = norms[tensor];
      if (weight == 0 || direction == 0) return 1.0;
      const double ratio = std::clamp(weight / direction, s["min_coeff"], s["max_coeff"]);
      coefficient(tensor) = s["coeff_beta"] * coefficient(tensor) + (1 - s["coeff_beta"]) * ratio;
      return ratio;
    });
  }

  void compressed_step(const PassDriver& present, StepReport& report) override {
    require_everywhere(StateMask().set(passes::kFreshSquare));
    if (freezes_now()) choose_scalings();
    const auto scaling_of = [&](std::size_t t) { return static_cast<float>(scaling(t)); };
    const PassDriver messages = average_momenta(present, report, scaling_of);
    const auto incoming = [&](std::size_t t) {
      return passes::LambIncoming{adam(t), scaling_of(t)};
    };
    const auto norms = messages.norms(incoming);
    const std::vector<float> overstated = messages.maxima(incoming);
    descend(messages, report, [&](std::size_t tensor) {
      const auto [adaptive, direction] = norms[tensor];
      // Weight decay is in the direction too, but does not depend on the variance.
      const double share = adaptive < direction ? adaptive / direction : 1;
      follow(tensor, share * overstated[tensor] + 1 - share);
      return coefficient(tensor) * factor(tensor);
    });
  }

  /// Brings all momenta to one size, since the whole model is sent with one scale.
  void choose_scalings() {
    const auto norms =
        driver(nullptr, table().placed()).norms([](std::size_t) { return passes::LambFreeze{}; });
    std::map<std::size_t, double> sizes;
    double total = 0;
    for (const std::size_t tensor : where(table().placed())) {
      const auto count = static_cast<double>(table()[tensor].weight.size);
      if (count == 0) continue;
      sizes[tensor] = norms[tensor][0] / std::sqrt(count);
      total += sizes[tensor];
    }
    for (const auto& [tensor, size] : sizes) {
      if (size > 0) scaling(tensor) = total / static_cast<double>(sizes.size()) / size;
    }
  }

  void follow(std::size_t tensor, double target) {
    const Settings& s = settings_of(tensor);
    const double reach = s["factor_threshold"] * factor(tensor);
    factor(tensor) = std::clamp(std::clamp(target, s["factor_min"], s["factor_max"]),
                                factor(tensor) - reach, factor(tensor) + reach);
  }

  /// Every rank asks `ratio_of` once for every tensor, whether or not it holds any of it.
  void descend(const PassDriver& tensors, StepReport& report,
               const std::function<double(std::size_t)>& ratio_of) {
    std::vector<float> ratios(table().size());
    for (const std::size_t tensor : where(tensors.chosen())) {
      ratios[tensor] = static_cast<float>(ratio_of(tensor));
      report.trust_ratios[table()[tensor].name] = ratios[tensor];
    }
    tensors.apply_and_all_gather([&](std::size_t t) {
      return passes::LambDescend{adam(t), ratios[t]};
    });
  }
};

}  // namespace

CompressedKind one_bit_lamb() {
  CompressedKind kind = one_bit_adam();
  kind.name = "onebitlamb";
  kind.title = "1-bit LAMB";
  kind.settings.insert(kind.settings.end(), {
                                                {"max_coeff", 10},
                                                {"min_coeff", 0.01},
                                                {"coeff_beta", 0.9, Domain::kBelowOne},
                                                {"factor_max", 4},
                                                {"factor_min", 0.5},
                                                {"factor_threshold", 0.1},
                                            });
  kind.state.emplace_back("exp_avg_sq_fresh");
  kind.make = make_compressed<OneBitLamb>;
  return kind;
}

}  // namespace shardwise
