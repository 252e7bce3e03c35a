#include "engine/grads/grad_bucketer.h"

#include <algorithm>
#include <array>
#include <utility>

#include "comm/messages.h"
#include "shardwise/error.h"
#include "util/digest.h"
#include "util/text.h"

namespace shardwise {

void GradBucketer::grow() {
  const std::size_t tensors = context_.table.size();
  present_.resize(tensors);
  unfrozen_.resize(tensors);
  factors_.resize(tensors, 1);
  local_.resize(tensors);
  arrived_.resize(tensors);
  held_.resize(tensors);
  exclusive_.resize(tensors);
  reducer_.grow();
}

bool GradBucketer::accepts(std::size_t tensor, const TensorView& gradient) {
  const Parameter& p = context_.table[tensor];
  if (p.group == Parameter::kNoGroup) {
    report_error(concat("'", p.name, "' got a gradient, but is in no parameter group"));
  } else if (gradient.size != p.weight.size || gradient.dtype != p.weight.dtype) {
    report_error(concat("the gradient of '", p.name, "' has ", gradient.size, " ",
                        dtype_name(gradient.dtype), " elements, but must match its weight's ",
                        p.weight.size, " ", dtype_name(p.weight.dtype), " elements"));
  } else if (gradient.device != p.weight.device ||
             (gradient.size > 0 && gradient.data == nullptr)) {
    report_error(concat("the gradient of '", p.name, "' is not in its weight's device's memory"));
  } else {
    return true;
  }
  return false;
}

void GradBucketer::add(std::size_t tensor, TensorView gradient, bool exclusive) {
  if (!accepts(tensor, gradient)) return;
  present_[tensor] = true;
  unfreeze(tensor);
  if (!sync_ && context_.plan.may_accumulate_locally()) return add_locally(tensor, gradient);

  const bool needs_roll_call = !context_.table.is_placed(tensor) && !is_paced();
  if (arrived_[tensor] || needs_roll_call) finish_round();
  if (!open_) open_round(tensor);
  in_backward_ = true;
  if (local_[tensor].in_use) {
    add_locally(tensor, gradient);
    gradient = local_[tensor].values;
    exclusive = false;
  }
  hold(tensor, std::move(gradient), exclusive);
  if (!is_paced()) send_buckets_before(ready_buckets());
}

void GradBucketer::add_zero(std::size_t tensor) {
  present_[tensor] = true;
  unfreeze(tensor);
}

void GradBucketer::unfreeze(std::size_t tensor) {
  const TensorTable& table = context_.table;
  unfrozen_[tensor] = !table.is_placed(tensor) && table[tensor].group != Parameter::kNoGroup;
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

void GradBucketer::hold(std::size_t tensor, TensorView gradient, bool exclusive) {
  exclusive_[tensor] = exclusive;
  arrived_[tensor] = true;
  local_[tensor].in_use = false;
  if (gradient.size > 0) held_[tensor] = std::move(gradient);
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

ControlExchange GradBucketer::call_roll(ControlMessage message) {
  const auto is_one = [](float factor) { return factor == 1; };
  if (std::exchange(has_factors_, false) && !std::ranges::all_of(factors_, is_one)) {
    edits_ = digest(concat(rounds_, ": ", join(factors_)), edits_);
    reducer_.rescale(factors_);
    std::ranges::fill(factors_, 1);
  }
  message.edits = edits_;
  message.unfreezing = std::exchange(has_unfrozen_, false);
  ControlExchange exchange(*context_.dp_group, message);
  if (exchange.any(&ControlMessage::unfreezing)) {
    context_.place(any_of_ranks(*context_.dp_group, unfrozen_));
    unfrozen_.assign(unfrozen_.size(), false);
    reducer_.grow();
  }
  return exchange;
}

void GradBucketer::open_round(std::optional<std::size_t> first) {
  if (!is_paced()) count_round(call_roll({.call = Call::kRound, .wide = has_local_sums()}));
  open_ = true;
  for (const std::size_t tensor : std::exchange(unused_, {})) {
    if (tensor != first && !arrived_[tensor] && !local_[tensor].in_use) hold(tensor, {});
  }
}

void GradBucketer::count_round(const ControlExchange& exchange) {
  ++rounds_;
  wide_ = exchange.any(&ControlMessage::wide);
}

void GradBucketer::send_buckets_before(std::size_t end) {
  for (; next_bucket_ < end; ++next_bucket_) {
    const Bucket& bucket = context_.table.buckets()[next_bucket_];
    reducer_.reduce(next_bucket_, wide_ ? DType::kFloat32 : bucket.dtype, held_, exclusive_);
    for (const Segment& segment : bucket.segments) {
      if (segment.end == held_[segment.tensor].size) held_[segment.tensor] = {};
    }
  }
}

void GradBucketer::close_round() {
  send_buckets_before(context_.table.buckets().size());
  forget_round();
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
  if (is_paced()) count_round(call_roll({.call = Call::kRound}));
  for (std::size_t tensor = 0; tensor < local_.size(); ++tensor) {
    if (local_[tensor].in_use) hold(tensor, local_[tensor].values);
  }
  close_round();
}

void GradBucketer::finish_backward() {
  finish_round();
  // Leaving earlier would let this rank enter a collective of the user's, and wait there for a rank
  // that waits for it in another round.
  if (std::exchange(in_backward_, false)) call_roll_past_passes({.call = Call::kEndOfBackward});
}

void GradBucketer::flush() {
  if (!open_ && has_local_sums()) open_round(std::nullopt);
  finish_backward();
}

ControlExchange GradBucketer::call_roll_past_rounds(ControlMessage message) {
  for (;;) {
    message.ready_buckets = ready_buckets();
    ControlExchange exchange = call_roll(message);
    if (!exchange.has(Call::kRound)) return exchange;
    count_round(exchange);
    close_round();
  }
}

ControlExchange GradBucketer::call_roll_past_passes(ControlMessage message) {
  ControlExchange exchange = call_roll_past_rounds(message);
  for (; exchange.has_unit(); exchange = call_roll_past_rounds(message)) serve_gathers(exchange);
  return exchange;
}

ControlExchange GradBucketer::rendezvous(ControlMessage message) {
  finish_backward();
  ControlExchange exchange = call_roll_past_passes(message);
  while (exchange.has(Call::kEndOfBackward)) exchange = call_roll_past_passes(message);
  return exchange;
}

void GradBucketer::serve_gathers(const ControlExchange& exchange) {
  require_one_unit(exchange);
  const ControlMessage& leader = exchange.leader();
  if (exchange.any(&ControlMessage::wants_unit)) context_.shards.gather(leader.unit, {});
  if (leader.prefetch != kNoUnit) context_.shards.gather(leader.prefetch, {});
  send_agreed_buckets(exchange);
}

ControlExchange GradBucketer::reach(ControlMessage message) {
  ControlExchange exchange = call_roll_past_rounds(message);
  require_one_unit(exchange);
  return exchange;
}

void GradBucketer::send_agreed_buckets(const ControlExchange& exchange) {
  send_buckets_before(exchange.ready_buckets());
}

void GradBucketer::require_one_unit(const ControlExchange& exchange) {
  const std::string mismatch = exchange.unit_mismatch(context_.partition.units);
  if (mismatch.empty()) return;
  forget_round();
  reset();
  throw InvalidInput(
      concat(mismatch, ". At stage 3 all ranks must run the same units in the same order: ",
             "put what differs inside one unit with units=, or use stage 2. The gradients since ",
             "the last step were dropped"));
}

void GradBucketer::rescale(std::size_t tensor, float factor) {
  finish_backward();
  if (rounds_ > 0) factors_[tensor] = factor == 0 ? 0 : factors_[tensor] * factor;
  has_factors_ = true;
  LocalSum& local = local_[tensor];
  if (factor == 0) {
    local.in_use = false;
  } else if (local.in_use) {
    context_.backend->scale({&local.values, 1}, factor);
  }
}

void GradBucketer::discard(std::size_t tensor) {
  rescale(tensor, 0);
  present_[tensor] = false;
}

void GradBucketer::discard_all() {
  finish_backward();
  const std::int64_t rounds = rounds_;
  reset();
  rounds_ = rounds;
  if (rounds > 0) edits_ = digest(concat(rounds, ": all"));
}

void GradBucketer::reset() {
  reducer_.clear();
  present_.assign(present_.size(), false);
  std::ranges::fill(factors_, 1);
  for (LocalSum& local : local_) local.in_use = false;
  in_backward_ = false;
  rounds_ = 0;
  edits_ = 0;
  fault_.clear();
}

void GradBucketer::report_error(const std::string& error_text) {
  if (fault_.empty()) fault_ = error_text;
}

std::int64_t GradBucketer::local_bytes() const {
  std::int64_t total = 0;
  for (const LocalSum& local : local_) total += local.values.bytes();
  return total;
}

}  // namespace shardwise
