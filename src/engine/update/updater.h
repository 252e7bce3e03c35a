#pragma once

#include <span>
#include <string>
#include <vector>

#include "engine/grads/reducer.h"
#include "engine/state/optimizer_state.h"
#include "shardwise/report.h"
#include "util/text.h"

namespace shardwise {

/// This is a step's gradient, once it is reduced and known to be finite.
struct ReducedGradient {
  const Reducer& sums;
  /// This turns the sums into the unscaled, clipped mean of all ranks, or of this shard group.
  float scale;
  /// These tensors got a gradient on some rank. The others must be left alone.
  const std::vector<bool>& present;
};

/// Turns a reduced gradient into new weights, and holds the state that this takes.
class Updater {
 public:
  virtual ~Updater() = default;

  /// Throws InvalidInput unless it can run with `groups`. Returns lines for require_agreement().
  [[nodiscard]] virtual std::vector<std::string> check(
      std::span<const Hyperparameters> groups) const = 0;

  /// Returns the lines of check() that all pipeline stages must share too.
  [[nodiscard]] std::vector<std::string> shared_signature(
      std::span<const Hyperparameters> groups) const {
    std::vector<std::string> signature = {
        "the optimizer " + name(),
        counted(std::ssize(groups), "parameter group") + " in its pipeline stage"};
    for (std::size_t i = 0; i < groups.size(); ++i) add_setting_lines(signature, groups[i], i);
    return signature;
  }

  /// Returns a number for each group. Groups that have no state array in common differ in it.
  [[nodiscard]] virtual std::vector<int> state_kinds(
      std::span<const Hyperparameters> groups) const {
    return std::vector<int>(groups.size());
  }

  /// Makes ready the state of every placed tensor.
  virtual void prepare(std::span<const Hyperparameters> groups) = 0;

  /// Returns whether the next update wants the mean gradient of all ranks. If not, each shard group
  /// keeps its own, and the update may overwrite it.
  [[nodiscard]] virtual bool wants_mean(std::span<const Hyperparameters> /*groups*/) {
    return true;
  }

  /// After wants_mean(), returns whether that update or any later one may want the mean.
  [[nodiscard]] virtual bool has_exact_steps_left() { return true; }

  /// Collective. Afterwards all ranks have the new weights, unless a custom optimizer has yet to
  /// run.
  virtual void update(const ReducedGradient& gradient, StepReport& report) = 0;

  /// Adds the latest update's trust ratios, if it has left them where a GPU found them.
  virtual void read_trust_ratios(StepReport& /*report*/) const {}

  /// Collective. Fills those of `full` that have data with their 16-bit weights' masters.
  virtual void gather_masters(const std::vector<TensorView>& full) = 0;

  virtual OptimizerState& state() = 0;

  /// Returns the updater of one optimizer of a list. Without a list, that is this one.
  virtual Updater& member(std::size_t /*optimizer*/) { return *this; }

  [[nodiscard]] virtual std::string name() const = 0;
  [[nodiscard]] virtual std::string describe() const = 0;
};

/// An updater needs an EngineContext, whose plan depends on whether that updater compresses.
struct UpdaterFactory {
  /// The updater is for the tensors and groups of the optimizer with this number.
  std::function<std::unique_ptr<Updater>(EngineContext&, std::size_t optimizer)> make;
  bool compresses = false;
};

}  // namespace shardwise
