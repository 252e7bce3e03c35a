#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <optional>
#include <variant>
#include <vector>

#include "backend/device_array.h"
#include "engine/state/sharded_state.h"

namespace shardwise {

/// These are what a rule steps along in place of the gradient, if it finds them in a first pass.
struct Directions {
  /// Each is laid out like this rank's shard of its bucket. Other buckets have no data here.
  std::vector<TensorView> by_bucket;
  /// Each tensor's direction counts this many times.
  std::vector<float> scales;
};

/// Runs a rule, or a pass of a compressed one, over this rank's shards of the chosen tensors.
/// This is the only loop that takes buckets to the kernels.
class PassDriver {
 public:
  /// A plain rule has `norms` where it has a trust ratio.
  struct PlainRule {
    const AnyRule* rule = nullptr;
    LayerNorms* norms = nullptr;
  };
  using TensorRule = std::variant<PlainRule, AnyPass>;
  using RuleFor = std::function<TensorRule(std::size_t tensor)>;

  /// Without `gradients`, rules must not use any.
  PassDriver(EngineContext& context, ShardedState& state, const Reducer* gradients,
             std::vector<bool> chosen, float gradient_scale = 1)
      : context_(context),
        state_(state),
        gradients_(gradients),
        chosen_(std::move(chosen)),
        gradient_scale_(gradient_scale) {}

  /// Returns a driver that does not scale, for passes that find a message in the gradient's place.
  [[nodiscard]] PassDriver on_messages() const { return {context_, state_, gradients_, chosen_}; }

  /// Returns a driver whose rules find `directions` in the gradient's place.
  [[nodiscard]] PassDriver along(Directions directions) const;

  /// Runs plain rules with `directions` in the place of the weights, which are left alone.
  void apply_into(const Directions& directions, const RuleFor& rule_for) const;

  /// Returns the squares of each tensor's two norms, over this rank's elements only.
  [[nodiscard]] std::vector<NormSums> measure(const RuleFor& rule_for) const;

  /// Collective in the shard group. These return each tensor's two norms, and largest candidate.
  [[nodiscard]] std::vector<std::array<double, 2>> norms(const RuleFor& rule_for) const;
  [[nodiscard]] std::vector<float> maxima(const RuleFor& rule_for) const;

  /// Collective. Fills `norms`, which are indexed by tensor, up to the trust
  /// ratios of plain rules. It does not wait for a GPU.
  void find_trust(const RuleFor& rule_for, const DeviceArray<LayerNorms>& norms) const;

  /// This skips the all-gather, for a pass whose weights another pass will replace.
  void apply(const RuleFor& rule_for) const;

  /// Collective in the shard group. Updates and all-gathers the buckets, in the order in which a
  /// forward pass needs them. With `overlap_step`, it leaves them among the PendingWeights.
  void apply_and_all_gather(const RuleFor& rule_for) const;

  /// Leaves each bucket's update to the PendingWeights. The rules live as long as their `owner`.
  void apply_when_needed(const RuleFor& rule_for, const std::shared_ptr<const void>& owner) const;

  [[nodiscard]] const std::vector<bool>& chosen() const { return chosen_; }
  [[nodiscard]] const Reducer& gradients() const { return *gradients_; }

 private:
  /// A pass has each tensor's rule, and the state arrays that those rules touch.
  struct Pass {
    std::vector<std::optional<TensorRule>> rules;
    StateUse use;
    /// A plain rule touches these arrays, and has this for CompactArrays::repeats_measure.
    std::map<const AnyRule*, std::pair<StateMask, bool>> plain = {};
  };

  using Kernel = std::function<void(std::span<UpdateSpan>)>;
  [[nodiscard]] Pass prepare(const RuleFor& rule_for, Phase phase) const;
  void add_plain_rule(Pass& pass, const AnyRule* rule, Phase phase) const;
  [[nodiscard]] std::vector<Segment> chosen_segments(std::size_t bucket) const;
  void run(const Pass& pass, std::size_t bucket, const Kernel& kernel) const;
  void follow_directions(std::size_t bucket, std::span<UpdateSpan> spans) const;
  void run_all(const Pass& pass, const Kernel& kernel) const;
  void add_across_ranks(const DeviceArray<LayerNorms>& norms) const;
  void measure_into(const RuleFor& rule_for, const DeviceArray<LayerNorms>& norms) const;

  EngineContext& context_;
  ShardedState& state_;
  const Reducer* gradients_;
  std::vector<bool> chosen_;
  float gradient_scale_;
  Directions directions_;
};

}  // namespace shardwise
