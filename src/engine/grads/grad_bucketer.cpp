#include "engine/grads/grad_bucketer.h"

#include <algorithm>
#include <array>
#include <utility>

#include "comm/messages.h"
#include "shardwise/error.h"
#include "util/digest.h"
#include "util/text.h"

namespace shardwise {

void Collector::grow() {
  const std::size_t tensors = space_.table.size();
  present_.resize(tensors);
  unfrozen_.resize(tensors);
  factors_.resize(tensors, 1);
  local_.resize(tensors);
  arrived_.resize(tensors);
  held_.resize(tensors);
  given_.resize(tensors);
  reducer_.grow();
}

bool Collector::accepts(std::size_t tensor, const TensorView& gradient) {
  const Parameter& p = space_.table[tensor];
  if (p.group == Parameter::kNoGroup) {
    report_fault(concat("'", p.name, "' got a gradient, but is in no parameter group"));
  } else if (gradient.size != p.weight.size || gradient.dtype != p.weight.dtype) {
    report_fault(concat("the gradient of '", p.name, "' has ", gradient.size, " ",
                        dtype_name(gradient.dtype), " elements, but must match its weight's ",
                        p.weight.size, " ", dtype_name(p.weight.dtype), " elements"));
  } else if (gradient.device != p.weight.device ||
             (gradient.size > 0 && gradient.data == nullptr)) {
    report_fault(concat("the gradient of '", p.name, "' is not in its weight's device's memory"));
  } else {
    return true;
  }
  return false;
}

void Collector::add(std::size_t tensor, TensorView gradient, bool given) {
  if (!accepts(tensor, gradient)) return;
  present_[tensor] = true;
  unfreeze(tensor);
  if (!sync_ && space_.plan.may_accumulate_locally()) return add_locally(tensor, gradient);

  const bool needs_roll_call = !space_.table.is_placed(tensor) && !is_paced();
  if (arrived_[tensor] || needs_roll_call) finish_round();
  if (!open_) open_round(tensor);
  in_backward_ = true;
  if (local_[tensor].in_use) {
    add_locally(tensor, gradient);
    gradient = local_[tensor].values;
    given = false;
  }
  hold(tensor, std::move(gradient), given);
  if (!is_paced()) send_buckets_before(ready_buckets());
}

void Collector::add_zero(std::size_t tensor) {
  present_[tensor] = true;
  unfreeze(tensor);
}

void Collector::unfreeze(std::size_t tensor) {
  const TensorTable& table = space_.table;
  unfrozen_[tensor] = !table.is_placed(tensor) && table[tensor].group != Parameter::kNoGroup;
  has_unfrozen_ = has_unfrozen_ || unfrozen_[tensor];
}

void Collector::add_locally(std::size_t tensor, const TensorView& gradient) {
  // An open round may still be reading this sum, or may have promised to send 16 bits.
  if (!sync_) finish_backward();
  LocalSum& local = local_[tensor];
  if (local.values.owner == nullptr) {
    local.values = space_.backend->allocate(DType::kFloat32, gradient.size);
  }
  const bool restart = !std::exchange(local.in_use, true);
  space_.backend->add(std::array{Sum{local.values, {gradient}, restart}});
}

bool Collector::has_local_sums() const { return std::ranges::any_of(local_, &LocalSum::in_use); }

void Collector::hold(std::size_t tensor, TensorView gradient, bool given) {
  given_[tensor] = given;
  arrived_[tensor] = true;
  local_[tensor].in_use = false;
  if (gradient.size > 0) held_[tensor] = std::move(gradient);
}

std::size_t Collector::ready_buckets() {
  const std::span<const Bucket> buckets = space_.table.buckets();
  for (; waiting_bucket_ < buckets.size(); ++waiting_bucket_, waiting_segment_ = 0) {
    const std::vector<Segment>& segments = buckets[waiting_bucket_].segments;
    for (; waiting_segment_ < segments.size(); ++waiting_segment_) {
      if (!arrived_[segments[waiting_segment_].tensor]) return waiting_bucket_;
    }
  }
  return waiting_bucket_;
}

RollCall Collector::call_roll(Header header) {
  const auto is_one = [](float factor) { return factor == 1; };
  if (std::exchange(has_factors_, false) && !std::ranges::all_of(factors_, is_one)) {
    edits_ = digest(concat(rounds_, ": ", join(factors_)), edits_);
    reducer_.rescale(factors_);
    std::ranges::fill(factors_, 1);
  }
  header.edits = edits_;
  header.unfreezing = std::exchange(has_unfrozen_, false);
  RollCall roll(*space_.world, header);
  if (roll.any(&Header::unfreezing)) {
    space_.place(any_of_ranks(*space_.world, unfrozen_));
    unfrozen_.assign(unfrozen_.size(), false);
    reducer_.grow();
  }
  return roll;
}

void Collector::open_round(std::optional<std::size_t> first) {
  if (!is_paced()) count_round(call_roll({.call = Call::kRound, .wide = has_local_sums()}));
  open_ = true;
  for (const std::size_t tensor : std::exchange(passed_over_, {})) {
    if (tensor != first && !arrived_[tensor] && !local_[tensor].in_use) hold(tensor, {});
  }
}

void Collector::count_round(const RollCall& roll) {
  ++rounds_;
  wide_ = roll.any(&Header::wide);
}

void Collector::send_buckets_before(std::size_t end) {
  for (; next_bucket_ < end; ++next_bucket_) {
    const Bucket& bucket = space_.table.buckets()[next_bucket_];
    reducer_.reduce(next_bucket_, wide_ ? DType::kFloat32 : bucket.dtype, held_, given_);
    for (const Segment& segment : bucket.segments) {
      if (segment.end == held_[segment.tensor].size) held_[segment.tensor] = {};
    }
  }
}

void Collector::close_round() {
  send_buckets_before(space_.table.buckets().size());
  forget_round();
}

void Collector::forget_round() {
  reducer_.finish_round();
  open_ = false;
  next_bucket_ = waiting_bucket_ = waiting_segment_ = 0;
  arrived_.assign(arrived_.size(), false);
  held_.assign(held_.size(), {});
}

void Collector::finish_round() {
  passed_over_.clear();
  if (!std::exchange(open_, false)) return;
  if (is_paced()) count_round(call_roll({.call = Call::kRound}));
  for (std::size_t tensor = 0; tensor < local_.size(); ++tensor) {
    if (local_[tensor].in_use) hold(tensor, local_[tensor].values);
  }
  close_round();
}

void Collector::finish_backward() {
  finish_round();
  // Leaving earlier would let this rank enter a collective of the user's, and wait there for a rank
  // that waits for it in another round.
  if (std::exchange(in_backward_, false)) call_roll_past_passes({.call = Call::kEndOfBackward});
}

void Collector::flush() {
  if (!open_ && has_local_sums()) open_round(std::nullopt);
  finish_backward();
}

RollCall Collector::call_roll_past_rounds(Header header) {
  for (;;) {
    header.ready_buckets = ready_buckets();
    RollCall roll = call_roll(header);
    if (!roll.has(Call::kRound)) return roll;
    count_round(roll);
    close_round();
  }
}

RollCall Collector::call_roll_past_passes(Header header) {
  RollCall roll = call_roll_past_rounds(header);
  for (; roll.has_unit(); roll = call_roll_past_rounds(header)) serve_gathers(roll);
  return roll;
}

RollCall Collector::meet(Header header) {
  finish_backward();
  RollCall roll = call_roll_past_passes(header);
  while (roll.has(Call::kEndOfBackward)) roll = call_roll_past_passes(header);
  return roll;
}

void Collector::serve_gathers(const RollCall& roll) {
  require_one_unit(roll);
  const Header& leader = roll.leader();
  if (roll.any(&Header::wants_unit)) space_.shards.gather(leader.unit, {});
  if (leader.prefetch != kNoUnit) space_.shards.gather(leader.prefetch, {});
  send_agreed_buckets(roll);
}

RollCall Collector::reach(Header header) {
  RollCall roll = call_roll_past_rounds(header);
  require_one_unit(roll);
  return roll;
}

void Collector::send_agreed_buckets(const RollCall& roll) {
  send_buckets_before(roll.ready_buckets());
}

void Collector::require_one_unit(const RollCall& roll) {
  const std::string mismatch = roll.unit_mismatch(space_.partition.units);
  if (mismatch.empty()) return;
  forget_round();
  reset();
  throw InvalidInput(
      concat(mismatch, ". At stage 3 all ranks must run the same units in the same order: ",
             "put what differs inside one unit with units=, or use stage 2. The gradients since ",
             "the last step were dropped"));
}

void Collector::rescale(std::size_t tensor, float factor) {
  finish_backward();
  if (rounds_ > 0) factors_[tensor] = factor == 0 ? 0 : factors_[tensor] * factor;
  has_factors_ = true;
  LocalSum& local = local_[tensor];
  if (factor == 0) {
    local.in_use = false;
  } else if (local.in_use) {
    space_.backend->scale({&local.values, 1}, factor);
  }
}

void Collector::discard(std::size_t tensor) {
  rescale(tensor, 0);
  present_[tensor] = false;
}

void Collector::discard_all() {
  finish_backward();
  const std::int64_t rounds = rounds_;
  reset();
  rounds_ = rounds;
  if (rounds > 0) edits_ = digest(concat(rounds, ": all"));
}

void Collector::reset() {
  reducer_.clear();
  present_.assign(present_.size(), false);
  std::ranges::fill(factors_, 1);
  for (LocalSum& local : local_) local.in_use = false;
  in_backward_ = false;
  rounds_ = 0;
  edits_ = 0;
  fault_.clear();
}

void Collector::report_fault(const std::string& fault) {
  if (fault_.empty()) fault_ = fault;
}

std::int64_t Collector::local_bytes() const {
  std::int64_t total = 0;
  for (const LocalSum& local : local_) total += local.values.bytes();
  return total;
}

}  // namespace shardwise
