#pragma once

#include <cstddef>
#include <functional>
#include <vector>

#include "engine/grads/reducer.h"
#include "engine/state/sharded_state.h"

namespace shardwise {

/// Runs passes over this rank's shards of some tensors.
class PassDriver {
 public:
  using PassFor = std::function<AnyPass(std::size_t tensor)>;

  /// Without `gradients`, passes must not use any.
  PassDriver(EngineContext& context, ShardedState& state, const Reducer* gradients,
             std::vector<bool> chosen, float gradient_scale = 1)
      : context_(context),
        state_(state),
        gradients_(gradients),
        chosen_(std::move(chosen)),
        gradient_scale_(gradient_scale) {}

  /// For the passes that find a message where the gradient was.
  [[nodiscard]] PassDriver on_messages() const { return {context_, state_, gradients_, chosen_}; }

  /// By tensor, of this rank's elements only.
  [[nodiscard]] std::vector<NormSums> measure(const PassFor& pass_for) const;

  /// Collective in the shard group. By tensor: the two norms, and the largest candidate.
  [[nodiscard]] std::vector<std::array<double, 2>> norms(const PassFor& pass_for) const;
  [[nodiscard]] std::vector<float> maxima(const PassFor& pass_for) const;

  /// For a pass whose weights another will replace.
  void apply(const PassFor& pass_for) const;

  /// Collective in the shard group.
  void apply_and_all_gather(const PassFor& pass_for) const;

  [[nodiscard]] const std::vector<bool>& chosen() const { return chosen_; }
  [[nodiscard]] const Reducer& gradients() const { return *gradients_; }

 private:
  using Work = std::function<void(std::size_t bucket, std::span<const UpdateSpan>)>;
  void for_each_bucket(const PassFor& pass_for, Phase phase, const Work& work) const;

  EngineContext& context_;
  ShardedState& state_;
  const Reducer* gradients_;
  std::vector<bool> chosen_;
  float gradient_scale_;
};

}  // namespace shardwise
