#include "engine/grads/grad_bucketer.h"

#include <algorithm>
#include <array>
#include <utility>

#include "comm/messages.h"
#include "util/digest.h"
#include "util/lists.h"
#include "util/text.h"

namespace shardwise {

GradBucketer::GradBucketer(EngineContext& context) : context_(context) {
  context.coordinator.connect(*this);
}

void GradBucketer::grow() {
  const std::size_t tensors = context_.table.size();
  for (auto* flags : {&present_, &consumed_, &unfrozen_, &arrived_}) flags->resize(tensors);
  factors_.resize(tensors, 1);
  local_.resize(tensors);
  held_.resize(tensors);
  reducer_.grow();
}

std::string GradBucketer::mismatch(std::size_t tensor, const TensorView& gradient) const {
  const Parameter& p = context_.table.at(tensor);
  const DType dtype = context_.table.dtypes(tensor).grad;
  if (p.group == Parameter::kNoGroup) {
    return concat("'", p.name, "' got a gradient, but is in no parameter group");
  }
  if (gradient.size != p.weight.size || gradient.dtype != dtype) {
    return concat("the gradient of '", p.name, "' has ", gradient.size, " ",
                  dtype_name(gradient.dtype), " elements, but must match its weight's ",
                  p.weight.size, " ", dtype_name(dtype), " elements");
  }
  if (gradient.device != p.weight.device || (gradient.size > 0 && gradient.data == nullptr)) {
    return concat("the gradient of '", p.name, "' is not in its weight's device's memory");
  }
  return "";
}

void GradBucketer::add(std::size_t tensor, Gradient gradient) {
  errors().guarded([&] {
    const std::string error = mismatch(tensor, gradient.view);
    error.empty() ? accept(tensor, std::move(gradient)) : errors().report_gradient_error(error);
  });
}

void GradBucketer::accept(std::size_t tensor, Gradient gradient) {
  add_zero(tensor);
  ++version_;
  if (!sync_ && context_.plan.may_accumulate_locally()) return add_locally(tensor, gradient.view);

  const bool needs_exchange = !context_.table.is_placed(tensor) && !is_stage_3();
  if (arrived_[tensor] || needs_exchange) finish_round();
  if (!open_) open_round(tensor);
  in_backward_ = true;
  if (local_[tensor].in_use) {
    add_locally(tensor, gradient.view);
    gradient = {local_[tensor].values};
  }
  hold(tensor, std::move(gradient));
  if (!is_stage_3()) send_buckets_before(ready_buckets());
}

void GradBucketer::add_zero(std::size_t tensor) {
  unfreeze(tensor);
  present_[tensor] = true;
}

void GradBucketer::unfreeze(std::size_t tensor) {
  const bool is_trained = context_.table.at(tensor).group != Parameter::kNoGroup;
  unfrozen_[tensor] = is_trained && !context_.table.is_placed(tensor);
  has_unfrozen_ = has_unfrozen_ || unfrozen_[tensor];
}

void GradBucketer::add_locally(std::size_t tensor, const TensorView& gradient) {
  // An open round may still be reading this sum, or may have promised to send 16 bits.
  if (!sync_) finish_backward();
  LocalSum& local = local_[tensor];
  if (local.values.owner == nullptr) {
    local.values = context_.backend->allocate(DType::kFloat32, gradient.size);
  }
  const bool restart = !std::exchange(local.in_use, true);
  context_.backend->add(std::array{Sum{local.values, {gradient}, restart}});
}

bool GradBucketer::has_local_sums() const { return std::ranges::any_of(local_, &LocalSum::in_use); }

void GradBucketer::hold(std::size_t tensor, Gradient gradient) {
  arrived_[tensor] = true;
  local_[tensor].in_use = false;
  if (gradient.view.size > 0) held_[tensor] = std::move(gradient);
}

std::size_t GradBucketer::ready_buckets() {
  const std::span<const Bucket> buckets = context_.table.buckets();
  for (; waiting_bucket_ < buckets.size(); ++waiting_bucket_, waiting_segment_ = 0) {
    const std::vector<Segment>& segments = buckets[waiting_bucket_].segments;
    for (; waiting_segment_ < segments.size(); ++waiting_segment_) {
      if (!arrived_[segments[waiting_segment_].tensor]) return waiting_bucket_;
    }
  }
  return waiting_bucket_;
}

void GradBucketer::before_exchange(ControlMessage& message) {
  const auto is_one = [](float factor) { return factor == 1; };
  if (std::exchange(has_factors_, false) && !std::ranges::all_of(factors_, is_one)) {
    edits_ = digest(concat(rounds_, ": ", join(factors_)), edits_);
    reducer_.rescale(factors_);
    std::ranges::fill(factors_, 1);
  }
  message.edits = edits_;
  message.unfreezing = std::exchange(has_unfrozen_, false);
  message.ready_buckets = ready_buckets();
}

void GradBucketer::after_exchange(const ControlExchange& exchange) {
  if (!exchange.any(&ControlMessage::unfreezing)) return;
  context_.place(any_of_ranks(*context_.dp_group, unfrozen_));
  unfrozen_.assign(unfrozen_.size(), false);
  reducer_.grow();
}

void GradBucketer::open_round(std::optional<std::size_t> first) {
  if (!is_stage_3()) count_round(context_.coordinator.exchange({.sends_fp32 = has_local_sums()}));
  open_ = true;
  for (const std::size_t tensor : std::exchange(unused_, {})) {
    if (tensor != first && !arrived_[tensor] && !local_[tensor].in_use) hold(tensor, {});
  }
}

void GradBucketer::count_round(const ControlExchange& exchange) {
  ++rounds_;
  sends_fp32_ = exchange.any(&ControlMessage::sends_fp32);
}

void GradBucketer::join_round(const ControlExchange& exchange) {
  count_round(exchange);
  send_buckets_before(context_.table.buckets().size());
  forget_round();
}

void GradBucketer::send_buckets_before(std::size_t end) {
  for (; next_bucket_ < end; ++next_bucket_) {
    const Bucket& bucket = context_.table.buckets()[next_bucket_];
    reducer_.reduce(next_bucket_, sends_fp32_ ? DType::kFloat32 : bucket.dtypes.grad, held_);
    for (const Segment& segment : bucket.segments) {
      if (segment.end == held_[segment.tensor].view.size) held_[segment.tensor] = {};
    }
  }
}

void GradBucketer::forget_round() {
  reducer_.finish_round();
  open_ = false;
  next_bucket_ = waiting_bucket_ = waiting_segment_ = 0;
  arrived_.assign(arrived_.size(), false);
  held_.assign(held_.size(), {});
}

void GradBucketer::finish_round() {
  unused_.clear();
  if (!std::exchange(open_, false)) return;
  if (is_stage_3()) count_round(context_.coordinator.exchange({.call = Call::kRound}));
  for (std::size_t tensor = 0; tensor < local_.size(); ++tensor) {
    if (local_[tensor].in_use) hold(tensor, {local_[tensor].values});
  }
  send_buckets_before(context_.table.buckets().size());
  forget_round();
}

void GradBucketer::finish_backward() {
  errors().guarded([&] {
    finish_round();
    // Leaving earlier would let this rank enter a collective of the user's, and wait there for a
    // rank that waits for it in another round.
    if (!std::exchange(in_backward_, false)) return;
    context_.coordinator.wait_for_passes({.call = Call::kEndOfBackward});
  });
}

void GradBucketer::flush() {
  if (!open_ && has_local_sums()) open_round(std::nullopt);
  finish_backward();
}

void GradBucketer::rescale(std::size_t tensor, float factor) {
  finish_backward();
  if (rounds_ > 0) factors_.at(tensor) = factor == 0 ? 0 : factors_.at(tensor) * factor;
  has_factors_ = true;
  LocalSum& local = local_.at(tensor);
  if (factor == 0) {
    local.in_use = false;
    if (consumed_[tensor]) add_zero(tensor);
  } else if (local.in_use) {
    context_.backend->scale({&local.values, 1}, factor);
  }
}

void GradBucketer::discard(std::size_t tensor) {
  consumed_.at(tensor) = false;
  rescale(tensor, 0);
  present_[tensor] = false;
}

void GradBucketer::discard_all(bool keep_zeros) {
  finish_backward();
  for (std::size_t tensor = 0; tensor < present_.size(); ++tensor) {
    consumed_[tensor] = keep_zeros && (consumed_[tensor] || present_[tensor]);
  }
  const std::int64_t rounds = rounds_;
  clear();
  rounds_ = rounds;
  if (rounds > 0) edits_ = digest(concat(rounds, ": all"));
  for (const std::size_t tensor : where(consumed_)) add_zero(tensor);
}

void GradBucketer::abandon() {
  forget_round();
  clear();
}

void GradBucketer::reset(std::vector<bool> consumed) {
  clear();
  consumed_ = std::move(consumed);
  consumed_.resize(present_.size());
}

void GradBucketer::forget_consumed(const std::vector<std::size_t>& tensors) {
  for (const std::size_t tensor : tensors) consumed_.at(tensor) = false;
}

void GradBucketer::clear() {
  reducer_.clear();
  present_.assign(present_.size(), false);
  std::ranges::fill(factors_, 1);
  for (LocalSum& local : local_) local.in_use = false;
  in_backward_ = false;
  rounds_ = 0;
  edits_ = 0;
  errors().clear_gradient_error();
}

std::int64_t GradBucketer::bytes() const {
  return reducer_.bytes() + sum_over(local_, [](const LocalSum& l) { return l.values.bytes(); });
}

}  // namespace shardwise
