#include "engine/control/coordinator.h"

#include <utility>

#include "comm/messages.h"
#include "comm/wait.h"
#include "util/text.h"

namespace shardwise {
namespace {

void require_open_everywhere(const ControlExchange& exchange) {
  if (!exchange.has(Call::kClosed)) return;
  throw InvalidInput(concat("rank ", exchange.rank_in_turn(), " called ",
                            name_of(exchange.turn().call),
                            " on a sharded model that another rank has closed or dropped"));
}

}  // namespace

Coordinator::Coordinator(Communicator& world, std::shared_ptr<Communicator> dp_group,
                         std::shared_ptr<ControlChannel> channel, std::shared_ptr<Traffic> traffic)
    : world_(world),
      dp_group_(metered(dp_group, traffic)),
      channel_(channel ? std::move(channel) : std::make_shared<ControlChannel>()),
      traffic_(std::move(traffic)),
      engine_(channel_->join(*this, std::move(dp_group))) {}

void Coordinator::complete(ControlMessage& message) {
  message.engine = engine_;
  weights_->before_exchange(message);
  gradients_->before_exchange(message);
}

std::function<ControlExchange()> Coordinator::start_exchange(const ControlMessage& message) {
  return [wait = ControlExchange::start(*metered(channel_->ranks(), traffic_), message),
          &replay = channel_->replay] {
    ControlExchange all = wait();
    replay.record(all);
    return all;
  };
}

ControlExchange Coordinator::exchange(ControlMessage& message) {
  complete(message);
  ControlExchange all = start_exchange(message)();
  message.left_replay = false;
  return all;
}

void Coordinator::catch_up(ControlMessage& message) {
  for (Coordinator* other : channel_->members_in(Activity::kRound)) {
    if (other->errors_.is_intact()) other->gradients_->cut_round_short();
  }
  channel_->has_open_pass |= message.in_pass;
  message.has_run_pass = channel_->has_run_pass |= message.in_pass;
  if (const auto unanswered = std::exchange(channel_->unanswered, std::nullopt)) {
    ControlExchange all = unanswered->wait();
    ControlMessage nothing{.call = Call::kElsewhere, .in_pass = true};
    if (Coordinator* asker = channel_->member(unanswered->engine)) asker->take_turn(all, nothing);
  }
}

ControlExchange Coordinator::wait_for_turn(ControlMessage message) {
  catch_up(message);
  while (true) {
    if (const std::optional<ControlMessage> recorded = channel_->replay.next()) {
      ControlExchange all({*recorded});
      if (replay_turn(all, message)) return all;
      message.left_replay = true;
    } else if (ControlExchange all = exchange(message); take_turn(all, message)) {
      return all;
    }
  }
}

void Coordinator::ask_for_unit(ControlMessage message) {
  catch_up(message);
  complete(message);
  // A backward pass begins with units that the forward pass has left in memory. Their compute can
  // be queued while the ranks agree to replay the rest.
  const bool needs_others =
      message.wants_unit || message.prefetch != kNoUnit || message.ready_buckets > 0;
  if (message.call == Call::kBackward && !needs_others && channel_->replay.would_start(message)) {
    channel_->unanswered = {engine_, start_exchange(message)};
  } else {
    wait_for_turn(message);
  }
}

bool Coordinator::take_turn(ControlExchange& all, ControlMessage& mine) {
  const ControlMessage turn = all.turn();
  const bool needs_all = turn.is_at_unit() || turn.call == Call::kRound ||
                         turn.call == Call::kReady || turn.call == Call::kEdit ||
                         turn.call == Call::kRead;
  if (needs_all && !all.is_of_one_engine()) {
    if (turn.engine != engine_) {
      serve_engine(turn.engine, mine.in_pass);
      return false;
    }
    all = exchange(mine);
  }
  return serve(all, mine);
}

bool Coordinator::replay_turn(const ControlExchange& recorded, ControlMessage& mine) {
  const ControlMessage& turn = recorded.turn();
  complete(mine);
  const bool lacks_unit = mine.unit == turn.unit && mine.wants_unit && !turn.wants_unit;
  if (turn.engine == engine_ && !lacks_unit) return serve_unit(recorded, mine);
  if (Coordinator* other = channel_->member(turn.engine)) {
    other->serve_unit(recorded, {.call = Call::kElsewhere});
  }
  return false;
}

void Coordinator::serve_engine(std::uint32_t engine, bool in_pass) {
  Coordinator* other = channel_->member(engine);
  if (other == nullptr) {
    return require_open_everywhere(start_exchange({.call = Call::kClosed, .engine = engine})());
  }
  ControlMessage message{.call = Call::kElsewhere, .in_pass = in_pass};
  other->serve(other->exchange(message), message);
}

bool Coordinator::serve_unit(const ControlExchange& exchange, const ControlMessage& mine) {
  const ControlMessage& turn = exchange.turn();
  weights_->serve_unit(exchange, mine);
  if (turn.in_pass) gradients_->send_ready_buckets(exchange);
  // A use outside a pass may be an edit, which a pass must not overtake.
  return mine.is_at_unit() && mine.unit == turn.unit && mine.in_pass == turn.in_pass;
}

bool Coordinator::serve(const ControlExchange& exchange, const ControlMessage& mine) {
  require_open_everywhere(exchange);
  if (exchange.is_of_one_engine()) gradients_->after_exchange(exchange);
  const ControlMessage& turn = exchange.turn();
  if (turn.is_at_end()) return exchange.ends(mine);
  if (turn.is_at_unit()) return serve_unit(exchange, mine);
  const bool is_mine = mine.call == turn.call;
  switch (turn.call) {
    case Call::kRead: {
      const bool wanted = is_mine && mine.read == turn.read;
      servers_.at(turn.read.kind)(turn.read, exchange.rank_in_turn(), wanted);
      return wanted;
    }
    case Call::kRound:
      if (!is_mine) gradients_->join_round(exchange);
      return is_mine;
    case Call::kReady:
      gradients_->send_ready_buckets(exchange);
      return is_mine;
    case Call::kEdit:
      weights_->serve_edit(exchange);
      return is_mine && mine.unit == turn.unit;
    case Call::kShardEdit:
      return is_mine;
    default:
      return true;
  }
}

bool Coordinator::ask(const Read& read) {
  const CurrentCall call(name_of(Call::kRead));
  const ControlExchange all =
      errors_.guarded([&] { return wait_for_turn({.call = Call::kRead, .read = read}); });
  return all.all([](const ControlMessage& message) { return message.call == Call::kRead; });
}

ControlExchange Coordinator::ask_for_round(bool is_last) {
  const bool is_alone = channel_->members_in(Activity::kBackward) == std::vector{this};
  return wait_for_turn({.call = Call::kRound, .ends_backward = is_last && is_alone});
}

ControlExchange Coordinator::end_backward(bool unsynced,
                                          const std::optional<ControlExchange>& last_round) {
  set(Activity::kBackward, false);
  channel_->has_open_pass = false;
  const auto ends_alike = [&](const ControlMessage& m) {
    return m.call == Call::kRound && m.ends_backward && m.unsynced == unsynced;
  };
  if (last_round && last_round->all(ends_alike)) return *last_round;
  return wait_for_turn({.call = Call::kEndOfBackward,
                        .expects_backward = is_in(Activity::kBackward),
                        .ends_backward = true,
                        .unsynced = unsynced});
}

void Coordinator::end_pass(bool expects_backward) {
  if (is_in(Activity::kForward) || !std::exchange(channel_->has_open_pass, false)) return;
  wait_for_turn({.call = Call::kEndOfPass, .expects_backward = expects_backward});
}

ControlExchange Coordinator::rendezvous(ControlMessage message, std::string error) {
  if (const std::string deferred = errors_.take_deferred(); error.empty()) error = deferred;
  const Call call = message.call;
  const bool rewrites = call == Call::kStep || call == Call::kMethod || call == Call::kLoad;
  if (error.empty() && rewrites && weights_->has_unit_in_use()) {
    error = "weights cannot be stepped or loaded inside gathered() or a forward; leave it first";
  }
  message.has_error = !error.empty();

  gradients_->finish_backward();
  ControlExchange all = wait_for_turn(message);
  if (!all.is_of_one_engine()) {
    throw InvalidInput(concat("the ranks are in calls of different sharded optimizers, such as ",
                              name_of(all.turn().call),
                              " on rank 0; every rank must call these, in the same order"));
  }
  channel_->has_run_pass = false;
  had_full_weights_ = all.any(&ControlMessage::has_full_weights);
  message.diverged = !all.all_equal(&ControlMessage::edits);
  // Each pipeline stage has units of its own, and gathers them by itself.
  const bool spans_stages = is_pipelined() && !all.has(Call::kOpen) && !all.has(Call::kKeep);
  Communicator& ranks = spans_stages ? world_ : *dp_group_;
  if (spans_stages) all = ControlExchange(world_, message);

  if (all.any(&ControlMessage::fatal)) fail_if_any(ranks, message.fatal ? error : "");
  all.require_one_call();
  if (message.diverged || all.any(&ControlMessage::diverged)) {
    gradients_->abandon();
    throw InvalidInput(
        "the ranks discarded or rescaled different gradients since the last step, or edited them "
        "differently, so all gradients were dropped. Gradients are summed across ranks during "
        "backward: call zero_grad, or change a p.grad, alike on every rank and at the same point. "
        "clip_grad_norm_ differs between ranks if it covers parameters outside the optimizer, or "
        "if a rank ran no backward pass; clip_norm= of shard() serves those cases");
  }
  if (all.any(&ControlMessage::has_error)) raise_on_all_ranks(ranks, error);
  return all;
}

void Coordinator::require_agreement_by_pp_stage(const std::vector<std::string>& signature) {
  if (!is_pipelined()) return require_agreement(*dp_group_, signature);
  try_on_all_ranks(world_, [&] { require_agreement(*dp_group_, signature); });
}

void Coordinator::fail_if_any(Communicator& ranks, const std::string& failure) {
  const std::string first = first_error(ranks, failure);
  if (first.empty()) return;
  errors_.expect_failure_on_all_ranks();
  throw Error(first);
}

void Coordinator::fail_anywhere_if_any(const std::string& failure) {
  try {
    errors_.guarded([&] { fail_if_any(*dp_group_, failure); });
  } catch (const Error&) {
    // A load would otherwise have to serve the rest of the pass first.
    channel_->replay.abandon();
    throw;
  }
}

}  // namespace shardwise
