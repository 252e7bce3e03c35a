#include "engine/context/coordinator.h"

#include "comm/messages.h"
#include "comm/wait.h"
#include "util/text.h"

namespace shardwise {

ControlExchange Coordinator::exchange_once(ControlMessage& message) {
  gradients_->before_exchange(message);
  ControlExchange all(dp_group_, message);
  gradients_->after_exchange(all);
  if (const auto serving = all.read_to_serve()) {
    const auto& [asker, read] = *serving;
    servers_.at(read.kind)(read, asker, message.call == Call::kRead && message.read == read);
  }
  return all;
}

ControlExchange Coordinator::exchange(ControlMessage message) {
  ControlExchange all = exchange_once(message);
  while (all.read_to_serve()) all = exchange_once(message);
  return all;
}

void Coordinator::ask(const Read& read) {
  const CurrentCall call(name_of(Call::kRead));
  ControlMessage message{.call = Call::kRead, .read = read};
  errors_.guarded([&] {
    while (true) {
      const auto served = exchange_once(message).read_to_serve();
      if (served && served->second == read) return;
    }
  });
}

ControlExchange Coordinator::end_backward(bool unsynced) {
  const ControlMessage message{.call = Call::kEndOfBackward, .unsynced = unsynced};
  ControlExchange all = wait_for_passes(message);
  while (!all.ends_backward(message)) all = wait_for_passes(message);
  return all;
}

ControlExchange Coordinator::wait_for_rounds(const ControlMessage& message) {
  ControlExchange all = exchange(message);
  for (; all.has(Call::kRound); all = exchange(message)) gradients_->join_round(all);
  return all;
}

ControlExchange Coordinator::wait_for_passes(const ControlMessage& message) {
  ControlExchange all = wait_for_rounds(message);
  for (; all.has_unit(); all = wait_for_rounds(message)) {
    require_one_unit(all);
    const ControlMessage& leader = all.leader();
    if (all.any(&ControlMessage::wants_unit)) shards_.all_gather(leader.unit, {});
    if (leader.prefetch != kNoUnit) shards_.all_gather(leader.prefetch, {});
    send_agreed_buckets(all);
  }
  return all;
}

ControlExchange Coordinator::reach_unit(const ControlMessage& message) {
  ControlExchange all = wait_for_rounds(message);
  require_one_unit(all);
  return all;
}

void Coordinator::send_agreed_buckets(const ControlExchange& exchange) {
  gradients_->send_buckets_before(exchange.ready_buckets());
}

void Coordinator::require_one_unit(const ControlExchange& exchange) {
  const std::string mismatch = exchange.unit_mismatch(shards_.units());
  if (mismatch.empty()) return;
  gradients_->abandon();
  throw InvalidInput(
      concat(mismatch, ". At stage 3 all ranks must run the same units in the same order: ",
             "put what differs inside one unit with units=, or use stage 2. The gradients since ",
             "the last step were dropped"));
}

ControlExchange Coordinator::rendezvous(ControlMessage message, std::string error) {
  if (const std::string deferred = errors_.take_deferred(); error.empty()) error = deferred;
  const Call call = message.call;
  const bool rewrites = call == Call::kStep || call == Call::kMethod || call == Call::kLoad;
  if (error.empty() && rewrites && !shards_.unsharded_units().empty()) {
    error = "weights cannot be stepped or loaded inside gathered() or a forward; leave it first";
  }
  message.has_error = !error.empty();

  gradients_->finish_backward();
  ControlExchange all = wait_for_passes(message);
  while (all.has(Call::kEndOfBackward)) all = wait_for_passes(message);
  message.diverged = !all.all_equal(&ControlMessage::edits);
  if (is_pipelined()) all = ControlExchange(world_, message);

  if (all.any(&ControlMessage::fatal)) fail_if_any(message.fatal ? error : "");
  all.require_one_call();
  if (message.diverged || all.any(&ControlMessage::diverged)) {
    gradients_->abandon();
    throw InvalidInput(
        "the ranks discarded or rescaled different gradients since the last step, or edited them "
        "differently, so all gradients were dropped. Gradients are summed across ranks during "
        "backward: call zero_grad, or change a p.grad, alike on every rank and at the same point");
  }
  if (all.any(&ControlMessage::has_error)) raise_on_all_ranks(world_, error);
  return all;
}

void Coordinator::require_agreement_by_pp_stage(const std::vector<std::string>& signature) {
  if (!is_pipelined()) return require_agreement(dp_group_, signature);
  try_on_all_ranks(world_, [&] { require_agreement(dp_group_, signature); });
}

void Coordinator::fail_if_any(const std::string& failure) {
  const std::string first = first_error(world_, failure);
  if (first.empty()) return;
  errors_.expect_failure_on_all_ranks();
  throw Error(first);
}

}  // namespace shardwise
