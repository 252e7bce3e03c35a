#pragma once

#include <cstddef>
#include <functional>
#include <optional>
#include <variant>
#include <vector>

#include "engine/state/sharded_state.h"
#include "engine/update/rule_step.h"

namespace shardwise {

/// Runs a rule, or a pass of a compressed one, over this rank's shards of the chosen tensors.
/// This is the only loop that takes buckets to the kernels.
class PassDriver {
 public:
  using TensorRule = std::variant<RuleStep::Coefficients, AnyPass>;
  using RuleFor = std::function<TensorRule(std::size_t tensor)>;

  /// A pass has each tensor's rule, and the state arrays that those rules touch.
  struct Pass {
    std::vector<std::optional<TensorRule>> rules;
    StateUse use;
  };

  /// This pass writes the weights. The caller picks the order of the buckets, which must be the
  /// same on all ranks of the shard group.
  class Update {
   public:
    Update(const PassDriver& driver, const RuleFor& rule_for);

    /// Updates this rank's shard of the bucket, and starts to all-gather the new weights.
    void apply(std::size_t bucket);

    /// Returns once this rank has the new weights of that bucket, and of those applied before it.
    void wait(std::size_t bucket) { all_gather_.wait(numbers_[bucket]); }

   private:
    friend PassDriver;
    const PassDriver& driver_;
    Pass pass_;
    std::vector<TensorView> weights_;
    BucketAllGather all_gather_;
    std::vector<std::size_t> numbers_;
  };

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

  /// Returns the squares of each tensor's two norms, over this rank's elements only.
  [[nodiscard]] std::vector<NormSums> measure(const RuleFor& rule_for) const;

  /// Collective in the shard group. These return each tensor's two norms, and largest candidate.
  [[nodiscard]] std::vector<std::array<double, 2>> norms(const RuleFor& rule_for) const;
  [[nodiscard]] std::vector<float> maxima(const RuleFor& rule_for) const;

  /// This skips the all-gather, for a pass whose weights another pass will replace.
  void apply(const RuleFor& rule_for) const;

  /// Collective in the shard group. Runs an Update to its end, in the order of the gradients.
  void apply_and_all_gather(const RuleFor& rule_for) const;

  [[nodiscard]] const std::vector<bool>& chosen() const { return chosen_; }
  [[nodiscard]] const Reducer& gradients() const { return *gradients_; }

 private:
  using Kernel = std::function<void(std::span<const UpdateSpan>)>;
  [[nodiscard]] Pass prepare(const RuleFor& rule_for, Phase phase) const;
  void run(const Pass& pass, std::size_t bucket, const Kernel& kernel) const;

  /// Runs a kernel that gives a result for each span, and combines the results of each tensor.
  template <class Result>
  std::vector<Result> collect(
      const Pass& pass, std::vector<Result> (Backend::*kernel)(std::span<const UpdateSpan>)) const;

  EngineContext& context_;
  ShardedState& state_;
  const Reducer* gradients_;
  std::vector<bool> chosen_;
  float gradient_scale_;
};

}  // namespace shardwise
