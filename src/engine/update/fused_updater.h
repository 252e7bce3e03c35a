#pragma once

#include <optional>
#include <string_view>

#include "engine/update/pass_driver.h"
#include "engine/update/rule_step.h"
#include "engine/update/updater.h"

namespace shardwise {

/// Runs a built-in rule on the shards, where they lie.
class FusedUpdater : public Updater {
 public:
  FusedUpdater(EngineContext& context, const RuleKind& kind, std::size_t optimizer);

  [[nodiscard]] std::vector<std::string> check(
      std::span<const Hyperparameters> groups) const override;
  void prepare(std::span<const Hyperparameters> groups) override;
  void update(const ReducedGradient& gradient, StepReport& report) override;
  void read_trust_ratios(StepReport& report) const override;
  void gather_masters(const std::vector<TensorView>& full) override { state_.gather_masters(full); }
  OptimizerState& state() override { return state_; }
  [[nodiscard]] std::string name() const override;
  [[nodiscard]] std::string describe() const override;

 protected:
  /// Collective. Returns what those of the `present` tensors step along that do not follow their
  /// gradient directly.
  virtual Directions find_directions(const ReducedGradient& /*gradient*/,
                                     const std::vector<bool>& /*present*/,
                                     const RuleStep& /*step*/) {
    return {};
  }

  [[nodiscard]] PassDriver driver_of(const ReducedGradient& gradient, std::vector<bool> tensors) {
    return {context_, state_, &gradient.sums, std::move(tensors), gradient.scale};
  }

  /// Returns those of the `chosen` tensors that are this optimizer's.
  [[nodiscard]] std::vector<bool> own(std::vector<bool> chosen) const {
    return context_.table.of_optimizer(optimizer_, std::move(chosen));
  }

  [[nodiscard]] EngineContext& context() const { return context_; }

  /// Returns each group's settings at the last prepare().
  [[nodiscard]] std::span<const Settings> settings() const { return settings_; }

 private:
  EngineContext& context_;
  const RuleKind& kind_;
  std::size_t optimizer_;
  std::vector<Settings> settings_;
  ShardedState state_;
  /// These are of the latest update. Only the tensors that were `adaptive_` have norms.
  std::vector<bool> updated_;
  std::vector<bool> adaptive_;
  std::optional<DeviceArray<LayerNorms>> norms_;
};

/// Throws InvalidInput for Muon, which muon/muon_updater.h runs.
UpdaterFactory fused_updater(std::string_view rule);

}  // namespace shardwise
