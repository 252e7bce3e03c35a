#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "engine/grads/grad_bucketer.h"
#include "engine/update/updater.h"

namespace shardwise {

/// This is one optimizer step, from the moment that all ranks have agreed to take it. The order is
/// reduce(), set_clip() if at all, apply() if the norm is finite, and finish(). A new gradient
/// makes it invalid, and another Step then starts from the sums so far.
class Step {
 public:
  /// The mean gradient is the sum of all gradients over `divisor`. The `present` tensors have a
  /// gradient on some rank.
  Step(EngineContext& context, GradBucketer& grads, Updater& updater,
       OptimizerState& exchange_state, double divisor, std::vector<bool> present)
      : context_(context),
        grads_(grads),
        updater_(updater),
        exchange_state_(exchange_state),
        divisor_(divisor),
        present_(std::move(present)) {}

  /// Collective. Completes the sums, and finds their norm.
  void reduce(std::span<const Hyperparameters> groups);

  [[nodiscard]] double grad_norm() const { return report_.grad_norm; }

  /// Returns whether each tensor has a gradient on any rank.
  [[nodiscard]] const std::vector<bool>& present() const { return present_; }

  void set_clip(double factor) { report_.clip_factor = factor; }

  /// Collective. Runs the updater, or that one of a list, on the clipped mean gradient.
  void apply(std::span<const Hyperparameters> groups, std::optional<std::size_t> optimizer);

  /// Collective. Lets `write` change the sums of `tensors`, alike on all replicas.
  void edit(const std::vector<bool>& tensors,
            const std::function<void(const ReducedGradient&)>& write);
  void discard(std::size_t tensor);

  /// Consumes the gradients.
  StepReport finish();

 private:
  void measure();
  void prepare_exchange_errors();
  void measure_each_replica();
  [[nodiscard]] ReducedGradient gradient() const;

  EngineContext& context_;
  GradBucketer& grads_;
  Updater& updater_;
  OptimizerState& exchange_state_;
  double divisor_;
  /// The user has multiplied every gradient by this, which the kernels do for free.
  double common_factor_ = 1;
  std::int64_t version_ = grads_.version();
  /// Under a compressed rule, each replica may keep a gradient of its own instead.
  bool is_mean_ = true;
  /// This is the square of the sums' norm, not of the gradient's.
  ExactSum squares_;
  std::vector<bool> present_;
  StepReport report_;
};

}  // namespace shardwise
