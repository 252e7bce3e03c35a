#include "engine/step.h"

#include <cmath>
#include <cstring>
#include <stdexcept>
#include <utility>

#include "comm/messages.h"
#include "util/lists.h"

namespace shardwise {

void Step::reduce(std::span<const Hyperparameters> groups) {
  is_mean_ = updater_.wants_mean(groups);
  grads_.sums().complete(is_mean_);
  const DeviceMesh& mesh = context_.plan.mesh;
  std::vector<ExactSum> squares(is_mean_ ? 1 : mesh.replicate_size);
  const int mine = is_mean_ ? 0 : mesh.replicate_rank();
  squares[mine] = grads_.sums().sum_squares(is_mean_);

  // One all-reduce carries the squares and the flags of this pipeline stage's tensors.
  const std::size_t bytes = squares.size() * sizeof(ExactSum);
  std::vector<std::int64_t> words(bytes / sizeof(std::int64_t));
  std::memcpy(words.data(), squares.data(), bytes);
  words.insert(words.end(), grads_.present().begin(), grads_.present().end());
  words = sum_values(context_.group(kDp), std::move(words));
  present_.assign(words.end() - std::ssize(grads_.present()), words.end());
  std::memcpy(static_cast<void*>(squares.data()), words.data(), bytes);
  squares = sum_values(context_.group(kPp), std::move(squares));

  // If one replica's gradient is not finite, all must skip the step.
  for (const ExactSum& replica : squares) squares_ += replica;
  if (std::isfinite(squares_.value())) squares_ = squares[mine];
  // Replicas share the divisor equally, so that the mean of their gradients is the mean gradient
  // even if they ran different numbers of micro-batches.
  divisor_ /= static_cast<double>(squares.size());
  report_.grad_norm = std::sqrt(squared_norm().value()) / divisor_;
}

ReducedGradient Step::gradient() const {
  if (version_ != grads_.version()) throw std::logic_error("a gradient came during the step");
  return {grads_.sums(), static_cast<float>(report_.clip_factor / divisor_), present_};
}

void Step::apply(std::span<const Hyperparameters> groups) {
  if (is_mean_) grads_.sums().all_gather_replicas();
  updater_.prepare(groups);
  reserve_on_all_ranks(context_, updater_.state());
  try {
    updater_.update(gradient(), report_);
  } catch (...) {
    if (context_.world->size() == 1) grads_.errors().expect_failure_on_all_ranks();
    throw;
  }
  require_state_intact(context_, updater_.state());
}

void Step::edit(const std::vector<bool>& tensors,
                const std::function<void(const ReducedGradient&)>& write) {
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
  grads_.reset(present_);
  updater_.state().forget_edits();
  report_.bytes_sent = std::exchange(*context_.bytes_sent, 0);
  return std::move(report_);
}

}  // namespace shardwise
