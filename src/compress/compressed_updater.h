#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "compress/kinds.h"
#include "compress/sign_allreduce.h"
#include "engine/update/pass_driver.h"
#include "util/lists.h"

namespace shardwise {

/// The three compressed optimizers share this base. Each shard group is one of their workers. All
/// that they remember is in the state's arrays and scalars, so any step can be resumed.
class CompressedUpdater : public Updater, private ShardedState {
 public:
  [[nodiscard]] std::vector<std::string> check(std::span<const Hyperparameters> groups) const final;
  void prepare(std::span<const Hyperparameters> groups) final;
  [[nodiscard]] bool wants_mean(std::span<const Hyperparameters> groups) final;
  [[nodiscard]] bool has_exact_steps_left() override { return !is_frozen(); }
  void update(const ReducedGradient& gradient, StepReport& report) final;
  void gather_masters(const std::vector<TensorView>& full) final {
    ShardedState::gather_masters(full);
  }
  OptimizerState& state() final { return *this; }
  [[nodiscard]] std::string name() const final { return kind_.name; }
  [[nodiscard]] std::string describe() const final;

 protected:
  CompressedUpdater(EngineContext& context, const CompressedKind& kind, Joining joining);

  /// Returns whether the step under way, which has not been counted yet, runs on the mean gradient.
  virtual bool is_exact() { return !is_frozen(); }
  /// By default this is plain Adam.
  virtual void exact_step(const PassDriver& present, StepReport& report);
  virtual void compressed_step(const PassDriver& present, StepReport& report) = 0;

  /// Returns the number of the step under way, from 1.
  std::int64_t step() { return static_cast<std::int64_t>(number("steps")) + 1; }

  /// Returns whether the variance is frozen, this many steps after the freeze step. It never thaws.
  bool is_frozen(std::int64_t delay = 0);

  /// Returns true only the first time that it is called in a frozen step.
  bool freezes_now();

  /// These return a number that is saved with the state, for the optimizer or for one tensor.
  double& number(std::string_view key, double initial = 0);
  double& number_of(std::size_t tensor, std::string_view key, double initial = 0);

  [[nodiscard]] const Settings& settings_of(std::size_t t) const {
    return settings_[table()[t].group];
  }
  [[nodiscard]] std::int64_t schedule(std::string_view setting) const;
  passes::PlainAdam adam(std::size_t tensor);
  std::int64_t variance_updates() { return static_cast<std::int64_t>(number("variance_updates")); }

  [[nodiscard]] const TensorTable& table() const { return context_.table; }
  PassDriver driver(const Reducer* gradients, std::vector<bool> chosen) {
    return {context_, *this, gradients, std::move(chosen)};
  }
  void require_where(const std::vector<bool>& tensors, StateMask arrays) {
    for (const std::size_t tensor : where(tensors)) require_all(tensor, arrays);
  }
  void require_everywhere(StateMask arrays) { require_where(table().placed(), arrays); }

  /// Collective. Replaces the messages by the workers' compressed mean. One worker has it already.
  void compress(const PassDriver& messages, StepReport& report);
  void forget_errors() { SignAllreduce::forget_errors(*context_.backend, *this); }

  /// Collective. Warns once per tensor of gradients that came after the variance froze, and of
  /// weight edits that were overwritten. `sums` counts both on this rank.
  void warn_of(const std::vector<NormSums>& sums, StepReport& report);

  /// Collective. Averages the workers' momenta, each times its tensor's `factor`, at one bit.
  /// Returns a driver whose passes find that mean as their gradient.
  PassDriver average_momenta(const PassDriver& present, StepReport& report,
                             const std::function<float(std::size_t tensor)>& factor);

  [[nodiscard]] bool is_per_replica(std::string_view array) const override;

 private:
  [[nodiscard]] bool is_divided(std::string_view array) const final;
  [[nodiscard]] StateMask needed_later() const final;

  EngineContext& context_;
  const CompressedKind& kind_;
  Joining joining_;
  std::vector<Settings> settings_;
  std::optional<SignAllreduce> allreduce_;
  /// Each tensor has two flags, one for each kind of warning.
  std::vector<bool> warned_;
};

template <class Optimizer>
std::unique_ptr<Updater> make_compressed(EngineContext& context, const CompressedKind& kind) {
  return std::make_unique<Optimizer>(context, kind);
}

}  // namespace shardwise
