#include "engine/grads/grad_bucketer.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "comm/messages.h"
#include "util/digest.h"
#include "util/lists.h"
#include "util/text.h"

namespace shardwise {

GradBucketer::GradBucketer(EngineContext& context, ExchangeErrors& exchange_errors)
    : context_(context), reducer_(context, exchange_errors) {
  context.coordinator.connect(*this);
}

void GradBucketer::grow() {
  follow_table();
  reducer_.grow();
}

void GradBucketer::follow_table() {
  const std::size_t tensors = context_.table.size();
  for (auto* flags : {&present_, &consumed_, &unfrozen_, &experts_, &arrived_})
    flags->resize(tensors);
  edits_.resize(tensors);
  local_.resize(tensors);
  held_.resize(tensors);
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

void GradBucketer::add_duplicate(std::size_t tensor) {
  errors().guarded([&] { accept(tensor, {}); });
}

void GradBucketer::accept(std::size_t tensor, Gradient gradient) {
  add_zero(tensor);
  ++version_;
  is_presence_shared_ = false;
  is_unsynced_ = !sync_;
  if (!sync_ && context_.plan.may_accumulate_locally()) return add_locally(tensor, gradient.view);

  announces_at_end_ = announces_at_end_ || was_cut_short_;
  if (is_too_late(tensor)) {
    open_ = open_ || next_bucket_ > 0;
    finish_round();
  }
  if (!open_) open_round(tensor);
  if (!std::exchange(in_backward_, true)) {
    context_.coordinator.set(Coordinator::Activity::kBackward, true);
  }
  if (local_[tensor].in_use) {
    add_locally(tensor, gradient.view);
    hold_local_sum(tensor);
  } else {
    hold(tensor, std::move(gradient));
  }
  if (!announces_at_end_) {
    send_buckets_before(ready_buckets());
  } else if (starts_exchange(tensor)) {
    context_.coordinator.wait_for_turn({.call = Call::kReady});
  }
}

void GradBucketer::mark_as_expert(std::size_t tensor) {
  experts_.at(tensor) = has_experts_ = announces_at_end_ = true;
}

// This must not depend on which gradients have come. Stage 3 has exchanges enough at its units.
bool GradBucketer::starts_exchange(std::size_t tensor) const {
  if (!has_experts_ || experts_[tensor] || context_.plan.stage == 3) return false;
  const auto ends_bucket = [&](std::size_t bucket) {
    return context_.table.buckets()[bucket].segments.back().tensor == tensor;
  };
  const bool follows_experts = tensor + 1 < experts_.size() && experts_[tensor + 1];
  return follows_experts || std::ranges::any_of(context_.table.buckets_of(tensor), ends_bucket);
}

// A bucket may also have left while this rank only served the others.
bool GradBucketer::is_too_late(std::size_t tensor) const {
  if (arrived_[tensor]) return true;
  if (!context_.table.is_placed(tensor)) return !announces_at_end_;
  return has_left(tensor);
}

bool GradBucketer::has_left(std::size_t tensor) const {
  const std::span<const std::size_t> buckets = context_.table.buckets_of(tensor);
  return !buckets.empty() && buckets.front() < next_bucket_;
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
  if (gradient.data == nullptr) return;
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

std::uint64_t GradBucketer::digest_of_edits() const {
  if (!has_sums_ || edits_.empty()) return history_;
  return edits_.digest(digest(concat(rounds_), history_));
}

void GradBucketer::commit() {
  if (std::exchange(some_rank_clamps_, false))
    reducer_.complete_in_pp_stage(/*across_replicas=*/true);
  history_ = digest_of_edits();
  if (!has_sums_) {
    reducer_.clear();
  } else if (!edits_.empty()) {
    if (context_.plan.loss_scale && !edits_.only_scale()) note_overflow();
    reducer_.apply(edits_.all());
  }
  edits_.clear();
  last_step_scale_.reset();
}

// A clamp makes an infinite sum finite, and the loss scale would then never fall.
void GradBucketer::note_overflow() {
  const std::vector<ExactSum> squares = reducer_.own_squares(/*across_replicas=*/false);
  bool has_overflow = false;
  for (std::size_t tensor = 0; tensor < squares.size(); ++tensor) {
    has_overflow |= !edits_[tensor].is_zero && !std::isfinite(squares[tensor].value());
  }
  hidden_overflow_ = has_overflow || hidden_overflow_.value_or(false);
}

bool GradBucketer::had_overflow() const {
  return hidden_overflow_ && any_of_ranks(*context_.dp_group, {*hidden_overflow_})[0];
}

void GradBucketer::note_sums_written() {
  ++rounds_;
  has_sums_ = true;
  reducer_.known() = {};
}

void GradBucketer::before_exchange(ControlMessage& message) {
  message.edits = digest_of_edits();
  message.clamps = has_sums_ && edits_.clamps();
  message.unsynced = is_unsynced_;
  message.has_all_gradients = message.ends_backward && present_ == context_.table.placed();
  message.is_in_round = open_ || message.call == Call::kRound;
  message.unfreezing = has_unfrozen_;
  message.sends_fp32 = holds_local_sum_ || (message.call == Call::kRound && has_local_sums());
  const bool expects_more = (open_ || message.in_pass) && message.call != Call::kRound;
  message.ready_buckets = expects_more ? ready_buckets() : context_.table.buckets().size();
}

void GradBucketer::after_exchange(const ControlExchange& exchange) {
  some_rank_clamps_ = exchange.any(&ControlMessage::clamps);
  // A replay has sent zeros for a backward pass that ended without any gradient.
  if (next_bucket_ > 0 && !exchange.any(&ControlMessage::is_in_round)) forget_round();
  if (!exchange.any(&ControlMessage::unfreezing)) return;
  context_.place(any_of_ranks(*context_.dp_group, unfrozen_));
  unfrozen_.assign(unfrozen_.size(), false);
  has_unfrozen_ = false;
  reducer_.grow();
}

void GradBucketer::open_round(std::optional<std::size_t> first) {
  if (!announces_at_end_) {
    announce_round(/*is_last=*/false);
    context_.coordinator.set(Coordinator::Activity::kRound, true);
  }
  open_ = true;
  for (const std::size_t tensor : std::exchange(unused_, {})) {
    if (tensor == first || arrived_[tensor]) continue;
    local_[tensor].in_use ? hold_local_sum(tensor) : hold(tensor, {});
  }
}

void GradBucketer::hold_local_sum(std::size_t tensor) {
  holds_local_sum_ = true;
  hold(tensor, {local_[tensor].values});
}

ControlExchange GradBucketer::announce_round(bool is_last) {
  ControlExchange exchange = context_.coordinator.ask_for_round(is_last);
  count_round(exchange);
  return exchange;
}

void GradBucketer::cut_round_short() {
  errors().guarded([&] { finish_round(); });
  was_cut_short_ = true;
}

void GradBucketer::count_round(const ControlExchange& exchange) {
  ++rounds_;
  sends_fp32_ = exchange.any(&ControlMessage::sends_fp32);
}

void GradBucketer::join_round(const ControlExchange& exchange) {
  count_round(exchange);
  is_presence_shared_ = false;
  send_buckets_before(context_.table.buckets().size());
  forget_round();
}

void GradBucketer::send_ready_buckets(const ControlExchange& exchange) {
  sends_fp32_ = exchange.any(&ControlMessage::sends_fp32);
  send_buckets_before(exchange.ready_buckets());
}

void GradBucketer::send_buckets_before(std::size_t end) {
  if (next_bucket_ == 0 && end > 0) {
    commit();
    has_sums_ = true;
  }
  for (; next_bucket_ < end; ++next_bucket_) {
    const Bucket& bucket = context_.table.buckets()[next_bucket_];
    reducer_.reduce(next_bucket_, sends_fp32_ ? DType::kFloat32 : bucket.dtypes.grad, held_);
    for (const Segment& segment : bucket.segments) {
      if (segment.end == held_[segment.tensor].view.size) held_[segment.tensor] = {};
    }
  }
}

void GradBucketer::forget_round() {
  context_.coordinator.set(Coordinator::Activity::kRound, false);
  reducer_.finish_round();
  open_ = holds_local_sum_ = false;
  next_bucket_ = waiting_bucket_ = waiting_segment_ = 0;
  arrived_.assign(arrived_.size(), false);
  held_.assign(held_.size(), {});
}

std::optional<ControlExchange> GradBucketer::finish_round(bool is_last) {
  unused_.clear();
  std::optional<ControlExchange> announcement;
  if (!std::exchange(open_, false)) return announcement;
  // Buckets may leave while this rank waits for its turn. Sums that have missed theirs stay here.
  for (std::size_t tensor = 0; tensor < local_.size(); ++tensor) {
    if (local_[tensor].in_use && !has_left(tensor)) hold_local_sum(tensor);
  }
  if (announces_at_end_) announcement = announce_round(is_last);
  send_buckets_before(context_.table.buckets().size());
  forget_round();
  return announcement;
}

void GradBucketer::finish_backward() {
  errors().guarded([&] {
    const std::optional<ControlExchange> last_round = finish_round(/*is_last=*/in_backward_);
    was_cut_short_ = false;
    if (!std::exchange(in_backward_, false)) return;
    share_presence(context_.coordinator.end_backward(is_unsynced_, last_round));
  });
}

// A parameter that no rank has used must have no gradient, as under DDP.
void GradBucketer::share_presence(const ControlExchange& exchange) {
  is_presence_shared_ = exchange.is_of_one_engine() && exchange.all([&](const ControlMessage& m) {
    return m.call == exchange.turn().call && m.ends_backward && !m.unsynced &&
           m.expects_backward == exchange.turn().expects_backward;
  });
  if (!is_presence_shared_) return;
  present_ =
      exchange.any(&ControlMessage::has_all_gradients) && !exchange.any(&ControlMessage::unfreezing)
          ? context_.table.placed()
          : any_of_ranks(*context_.dp_group, present_);
}

std::vector<bool> GradBucketer::maybe_present() const {
  std::vector<bool> maybe = present_;
  if (!is_presence_shared_) maybe.assign(maybe.size(), true);
  // Another pipeline stage may have used it.
  for (const Tie& tie : context_.ties) maybe[tie.tensor] = true;
  return maybe;
}

void GradBucketer::flush() {
  do {
    if (!open_ && has_local_sums()) open_round(std::nullopt);
    finish_backward();
  } while (has_local_sums());
}

void GradBucketer::rescale(std::size_t tensor, float factor) {
  finish_backward();
  edits_.scale(tensor, factor);
  if (local_[tensor].in_use) context_.backend->scale({&local_[tensor].values, 1}, factor);
}

void GradBucketer::zero(std::size_t tensor) {
  finish_backward();
  edits_.replace(tensor, {.is_zero = true});
  local_[tensor].in_use = false;
  if (consumed_[tensor]) add_zero(tensor);
}

void GradBucketer::discard(std::size_t tensor) {
  consumed_.at(tensor) = false;
  zero(tensor);
  present_[tensor] = false;
}

void GradBucketer::discard_all(bool keep_zeros) {
  finish_backward();
  for (std::size_t tensor = 0; tensor < present_.size(); ++tensor) {
    consumed_[tensor] = keep_zeros && (consumed_[tensor] || present_[tensor]);
  }
  const std::int64_t rounds = rounds_;
  const bool knows_zeros = is_presence_shared_ || !keep_zeros;
  clear();
  edits_.clear();
  rounds_ = rounds;
  is_presence_shared_ = knows_zeros;
  if (rounds > 0) history_ = digest(concat(rounds, ": all"));
  for (const std::size_t tensor : where(consumed_)) add_zero(tensor);
  // No other rank can ask for the sums, and they may be holding on to autograd's memory.
  if (context_.plan.mesh.dp_size() == 1) commit();
}

void GradBucketer::abandon() {
  forget_round();
  clear();
}

void GradBucketer::reset(std::vector<bool> consumed, std::optional<double> scale) {
  clear();
  last_step_scale_ = scale;
  consumed_ = std::move(consumed);
  consumed_.resize(present_.size());
}

void GradBucketer::forget_consumed(const std::vector<std::size_t>& tensors) {
  for (const std::size_t tensor : tensors) consumed_.at(tensor) = false;
}

// The sums stay until the next commit, for a rank that has yet to read them.
void GradBucketer::clear() {
  present_.assign(present_.size(), false);
  for (LocalSum& local : local_) local.in_use = false;
  context_.coordinator.set(Coordinator::Activity::kBackward, false);
  in_backward_ = has_sums_ = is_unsynced_ = some_rank_clamps_ = false;
  hidden_overflow_.reset();
  is_presence_shared_ = true;
  last_step_scale_.reset();
  rounds_ = 0;
  history_ = 0;
  errors().clear_gradient_error();
}

std::int64_t GradBucketer::bytes() const {
  return reducer_.bytes() + sum_over(local_, [](const LocalSum& l) { return l.values.bytes(); });
}

}  // namespace shardwise
