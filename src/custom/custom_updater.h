#pragma once

#include <cstddef>
#include <functional>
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
    /// These are empty unless they were measured, and no result depends on the owners.
    OwnedState::Costs costs = {};
    /// The frontend can wait for each gradient at its first use.
    bool waits_at_first_use = false;
    std::int64_t least_resident = MappedStore::kLeastLimit;
  };

  /// These are indexed by tensor. The views are empty for tensors that this rank does not own.
  struct Handover {
    std::vector<TensorView> masters;
    std::vector<TensorView> gradients;
    /// Other ranks own these, so any state that this one has for them is waste.
    std::vector<bool> elsewhere;
    /// Each of these gradients needs wait_for_gradient() before its first use.
    std::vector<std::size_t> in_flight = {};
  };

  /// This maps each tensor whose gradient the optimizer changed to the new values, or to nothing if
  /// the optimizer set it to None.
  using GradientChanges = std::map<std::size_t, std::optional<TensorView>>;

  static UpdaterFactory factory(const Optimizer& optimizer);

  /// Throws Error if the optimizer of this number is a built-in rule.
  static CustomUpdater& of(EngineCore& engine, std::size_t number);

  CustomUpdater(EngineContext& context, Optimizer optimizer, std::size_t number);
  CustomUpdater(const CustomUpdater&) = delete;
  CustomUpdater& operator=(const CustomUpdater&) = delete;
  ~CustomUpdater() override;

  /// Returns the refreshed masters, and the last update()'s gradients, which it gives only once.
  Handover hand_over();

  /// update() has started every transfer, so these need no more of any other rank.
  void wait_for_gradient(std::size_t tensor);
  void wait_for_gradients();

  /// Returns the masters by tensor, without refreshing them from their weights.
  const std::vector<TensorView>& masters();

  /// Collective. Refreshes the masters from shards and slices, before an optimizer reads them.
  void follow_shards();

  /// Call this for a master that the optimizer replaced rather than changed in place.
  void rebind_master(std::size_t tensor, TensorView master);

  /// Collective. Gives all ranks the owners' weights, and makes the engine's gradient follow the
  /// owners' `changes`. A `failure` on any rank is thrown on all.
  void finish_update(EngineCore& engine, const std::string& failure,
                     const GradientChanges& changes);

  [[nodiscard]] std::vector<std::string> check(
      std::span<const Hyperparameters> groups) const override;
  void prepare(std::span<const Hyperparameters> groups) override;
  void update(const ReducedGradient& gradient, StepReport& report) override;
  void gather_masters(const std::vector<TensorView>& full) override;
  OwnedState& state() override { return state_; }
  [[nodiscard]] std::string name() const override { return optimizer_.name; }
  [[nodiscard]] std::string describe() const override;

 private:
  /// These are the pieces of a bucket that this rank has in its shard, by their owner, and those
  /// that it has in full tensors, by the rank whose shard they are in.
  struct Routes {
    std::vector<Pieces> by_owner;
    std::vector<Pieces> by_holder;
  };

  /// Returns whether the bucket has this optimizer's tensors, and those are not split.
  [[nodiscard]] bool has_bucket(std::size_t bucket) const;
  [[nodiscard]] std::vector<bool> unsplit(std::vector<bool> tensors) const;
  /// Updates the masters of these weights. That of an fp32 weight is only a working copy.
  void follow_weights(const FullTensors& weights);
  void follow_slices();
  [[nodiscard]] Routes routes(std::size_t bucket, const TensorView& shard,
                              const std::vector<TensorView>& full,
                              const std::vector<bool>& chosen) const;
  void send_to_owners(const ReducedGradient& gradient);
  void round_masters();
  [[nodiscard]] Pending start_scatter(std::size_t bucket, const TensorView& shard);
  void scatter_to_shards();
  void mark_own_stream();
  void follow_gradients(EngineCore& engine, const GradientChanges& changes);
  void overwrite_sums(const ReducedGradient& gradient, const GradientChanges& changes,
                      const std::vector<bool>& edited);

  /// Returns the tensors that have a master here, and whose weight is not sharded.
  std::vector<std::size_t> with_full_weights();

  /// Calls `work` with `{master, weight}` pairs: all at once, or from the disk one at a time.
  void with_masters(const FullTensors& weights, const std::function<void(std::vector<Copy>)>& work);

  EngineContext& context_;
  Optimizer optimizer_;
  OwnedState state_;
  bool has_started_ = false;
  std::vector<TensorView> gradients_;
  /// The gradients of these buckets are still on their way.
  std::map<std::size_t, Pending> arrivals_;
  /// The masters agree with this version of the shards.
  std::int64_t followed_ = 0;
};

}  // namespace shardwise
