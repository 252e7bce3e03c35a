#include "engine/step.h"

#include <cmath>
#include <limits>
#include <stdexcept>
#include <utility>

#include "comm/messages.h"
#include "util/lists.h"
#include "util/profiler.h"

namespace shardwise {

void Step::reduce(std::span<const Hyperparameters> groups) {
  const ProfilerRange range("grad_norm");
  is_mean_ = updater_.wants_mean(groups) || context_.plan.mesh.replicate_size == 1;
  const GradEdits& edits = grads_.edits();
  bool may_fold = is_mean_ && !context_.is_pipelined() && edits.only_scale();
  // The exchange's errors must have one unit from step to step. So the last edits always follow it,
  // as they do after a read. A compressed rule has no reads, and there they always come first.
  if (context_.plan.quantizes_exchange()) {
    if (context_.plan.compressed) {
      may_fold = false;
    } else if (grads_.has_sums()) {
      grads_.sums().complete_in_pp_stage(/*across_replicas=*/true);
    }
  }
  if (!may_fold || !grads_.has_sums()) grads_.commit();
  measure();
  if (!edits.empty()) {
    // A factor that all tensors share, as after a clip, costs nothing inside the update. Others,
    // and those that could turn an overflow into a number or back, go into the sums after all.
    common_factor_ = edits.common_factor(present_).value_or(0);
    if (!std::isnormal(common_factor_) || !std::isfinite(squares_.value())) {
      common_factor_ = 1;
      grads_.commit();
      measure();
    }
  }
  if (!is_mean_) measure_each_replica();
  report_.grad_norm = std::sqrt(squares_.value()) * std::abs(common_factor_) / divisor_;
}

void Step::measure() {
  Reducer& sums = grads_.sums();
  sums.complete(is_mean_);
  if (!is_mean_) return;
  ExactSum total = sum_over(sums.all_squares(), std::identity());
  if (grads_.had_overflow()) total.add(std::numeric_limits<float>::infinity());
  squares_ = sum_values(*context_.pp_group, std::vector{total})[0];
}

void Step::measure_each_replica() {
  const DeviceMesh& mesh = context_.plan.mesh;
  std::vector<ExactSum> squares(mesh.replicate_size);
  squares[mesh.replicate_rank()] =
      sum_over(grads_.sums().own_squares(/*across_replicas=*/false), std::identity());
  squares = sum_values(*context_.world, std::move(squares));

  // If one replica's gradient is not finite, all must skip the step.
  squares_ = sum_over(squares, std::identity());
  if (std::isfinite(squares_.value())) squares_ = squares[mesh.replicate_rank()];
  // Replicas share the divisor equally, so that the mean of their gradients is the mean gradient
  // even if they ran different numbers of micro-batches.
  divisor_ /= mesh.replicate_size;
}

ReducedGradient Step::gradient() const {
  if (version_ != grads_.version()) throw std::logic_error("a gradient came during the step");
  const double scale = report_.clip_factor * common_factor_ / divisor_;
  return {grads_.sums(), static_cast<float>(scale), present_};
}

void Step::prepare_exchange_errors() {
  if (!context_.plan.has_exchange_errors()) return;
  // Freeing them now makes room for the errors of the compressed steps.
  if (!updater_.has_exact_steps_left()) return exchange_state_.discard();
  reserve_on_all_ranks(context_, exchange_state_);
  require_state_intact(context_, exchange_state_);
}

void Step::apply(std::span<const Hyperparameters> groups, std::optional<std::size_t> optimizer) {
  const ProfilerRange range("update");
  if (is_mean_) grads_.sums().all_gather_replicas();
  prepare_exchange_errors();
  updater_.prepare(groups);
  reserve_on_all_ranks(context_, updater_.state());
  try {
    (optimizer ? updater_.member(*optimizer) : updater_).update(gradient(), report_);
  } catch (...) {
    if (context_.world->size() == 1) grads_.errors().expect_failure_on_all_ranks();
    throw;
  }
  require_state_intact(context_, updater_.state());
}

void Step::edit(const std::vector<bool>& tensors,
                const std::function<void(const ReducedGradient&)>& write) {
  if (grads_.has_sums()) grads_.commit();
  grads_.edits().clear();
  common_factor_ = 1;
  for (const std::size_t tensor : where(tensors)) {
    grads_.add_zero(tensor);
    present_[tensor] = true;
  }
  grads_.note_sums_written();
  grads_.sums().stop_aliasing();
  grads_.sums().all_gather_replicas();
  write(gradient());
}

void Step::discard(std::size_t tensor) {
  grads_.discard(tensor);
  present_[tensor] = false;
}

StepReport Step::finish() {
  if (std::isfinite(report_.grad_norm)) {
    grads_.sums().exchange_errors().keep_pending(report_.clip_factor);
  }
  grads_.reset(present_, report_.clip_factor / divisor_);
  updater_.state().note_step();
  const Traffic traffic = std::exchange(*context_.traffic, {});
  report_.bytes_sent = traffic.bytes_sent;
  report_.wait_seconds = traffic.waited.count();
  return std::move(report_);
}

}  // namespace shardwise
