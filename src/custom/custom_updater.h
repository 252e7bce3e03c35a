#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "custom/owned_state.h"
#include "engine/core.h"

namespace shardwise {

/// This serves an optimizer that the frontend runs on full tensors. update() sends each gradient to
/// its tensor's owner; the frontend then steps what it owns, and calls finish_update().
class CustomUpdater final : public Updater {
 public:
  struct Optimizer {
    std::string name;
    /// It looks across tensors, so every rank must own them all.
    bool replicated = false;
    std::string description;
  };

  /// These are indexed by tensor. The views are empty for tensors that this rank does not own.
  struct Handover {
    std::vector<TensorView> masters;
    std::vector<TensorView> gradients;
    /// Other ranks own these, so any state that this one has for them is waste.
    std::vector<bool> elsewhere;
  };

  /// This maps each tensor whose gradient the optimizer changed to the new values, or to nothing if
  /// the optimizer set it to None.
  using GradientChanges = std::map<std::size_t, std::optional<TensorView>>;

  static UpdaterFactory factory(const Optimizer& optimizer);

  /// Throws Error if the optimizer of this number is a built-in rule.
  static CustomUpdater& of(EngineCore& engine, std::size_t number);

  CustomUpdater(EngineContext& context, Optimizer optimizer, std::size_t number);

  /// Returns the refreshed masters, and the last update()'s gradients, which it gives only once.
  Handover hand_over();

  /// Returns the masters by tensor, without refreshing them from their weights.
  const std::vector<TensorView>& masters();

  /// Collective. Refreshes the masters from stage 3's shards, before an optimizer reads them.
  void follow_shards();

  /// Call this for a master that the optimizer replaced rather than changed in place.
  void rebind_master(std::size_t tensor, TensorView master);

  /// Collective. Gives all ranks the owners' weights, and makes the engine's gradient follow the
  /// owners' `changes`. A `failure` on any rank is thrown on all.
  void finish_update(EngineCore& engine, const std::string& failure,
                     const GradientChanges& changes);

  [[nodiscard]] std::vector<std::string> check(
      std::span<const Hyperparameters> groups) const override;
  void prepare(std::span<const Hyperparameters> /*groups*/) override { state_.grow(); }
  void update(const ReducedGradient& gradient, StepReport& report) override;
  void gather_masters(const std::vector<TensorView>& full) override;
  OwnedState& state() override { return state_; }
  [[nodiscard]] std::string name() const override { return optimizer_.name; }
  [[nodiscard]] std::string describe() const override { return optimizer_.description; }

 private:
  enum class Towards : std::uint8_t { kOwners, kShards };

  /// Collective. Copies between this rank's `shard` of a bucket and the owners' `full` tensors, for
  /// the `chosen` tensors.
  void exchange(std::size_t bucket, const TensorView& shard, const std::vector<TensorView>& full,
                const std::vector<bool>& chosen, Towards direction, TransferWindow& window);
  void scatter_to_shards();
  void follow_gradients(EngineCore& engine, const GradientChanges& changes);
  void overwrite_sums(const ReducedGradient& gradient, const GradientChanges& changes,
                      const std::vector<bool>& edited);

  /// Returns `{master, weight}` for each master whose weight is not sharded.
  std::vector<Copy> masters_from_weights();

  EngineContext& context_;
  Optimizer optimizer_;
  OwnedState state_;
  std::vector<TensorView> gradients_;
  /// The masters agree with this version of the shards.
  std::int64_t followed_ = 0;
};

}  // namespace shardwise
