#include "engine/control/control_exchange.h"

#include <tuple>

#include "comm/messages.h"
#include "comm/wait.h"
#include "shardwise/error.h"
#include "util/profiler.h"
#include "util/text.h"

namespace shardwise {
namespace {

// [Note: whose turn it is]
//
// Ranks may ask for different things at one exchange. One request is served, and the other ranks
// ask again. The one that comes earliest in a training loop goes first, so a rank that is behind
// catches up, and from then on shares each all-gather and each round with the others.
//
// An edit waits for the ranks that are behind, or they would gather it and then make it again. But
// no rank can be behind one that has run no pass since the last step, so its edits go first.
enum class Urgency : std::uint8_t {
  kRead,
  kUse,
  kEarlyShardEdit,
  kEarlyEdit,
  kForward,
  kBackward,
  kEditInPass,
  kRound,
  kShardEdit,
  kEdit,
  kNone,
};

Urgency urgency_of(const ControlMessage& message) {
  switch (message.call) {
    case Call::kRead:
      return Urgency::kRead;
    case Call::kForward:
      return Urgency::kForward;
    case Call::kBackward:
    case Call::kReady:
      return Urgency::kBackward;
    case Call::kRound:
      return Urgency::kRound;
    case Call::kUse:
      return Urgency::kUse;
    case Call::kShardEdit:
      return message.has_run_pass ? Urgency::kShardEdit : Urgency::kEarlyShardEdit;
    case Call::kEdit:
      if (message.in_pass) return Urgency::kEditInPass;
      return message.has_run_pass ? Urgency::kEdit : Urgency::kEarlyEdit;
    default:
      return Urgency::kNone;
  }
}

bool continues_pass(const ControlMessage& message) {
  const Urgency urgency = urgency_of(message);
  return urgency >= Urgency::kForward && urgency <= Urgency::kRound;
}

template <class Work>
auto naming_call(int rank, Call call, const Work& work) {
  const CurrentCall current(name_of(call));
  try {
    return work();
  } catch (const FailedWait&) {
    throw;
  } catch (const CommunicationError& error) {
    throw CommunicationError(concat("rank ", rank, " could not reach the other ranks in ",
                                    name_of(call), ", which every rank must call. ", error.what()));
  }
}

}  // namespace

std::string_view name_of(Call call) {
  switch (call) {
    case Call::kRound:
    case Call::kReady:
    case Call::kBackward:
    case Call::kEndOfBackward:
      return "backward";
    case Call::kForward:
      return "forward";
    case Call::kEndOfPass:
      return "the end of a forward or backward pass";
    case Call::kUse:
      return "a read of a sharded weight";
    case Call::kEdit:
    case Call::kShardEdit:
      return "an edit of a sharded weight";
    case Call::kElsewhere:
    case Call::kClosed:
      return "a call on another sharded model";
    case Call::kStep:
      return "step";
    case Call::kFullGradients:
      return "full_gradients";
    case Call::kFullParameters:
      return "full_parameters";
    case Call::kAddGroup:
      return "add_param_group";
    case Call::kMethod:
      return "a method of the optimizer";
    case Call::kEndOfCustomStep:
      return "the end of the optimizer's own step";
    case Call::kSave:
      return "save";
    case Call::kLoad:
      return "load";
    case Call::kOpen:
      return "gathered or close";
    case Call::kKeep:
      return "the end of gathered";
    case Call::kRead:
      return "a read of p.grad or of the optimizer's state";
  }
  return "an unknown function";
}

std::function<ControlExchange()> ControlExchange::start(Communicator& ranks,
                                                        const ControlMessage& mine) {
  const auto all = std::make_shared<std::vector<ControlMessage>>(ranks.size());
  (*all)[ranks.rank()] = mine;
  const std::shared_ptr<Transfer> transfer =
      naming_call(ranks.rank(), mine.call, [&] { return ranks.all_gather(shared_bytes(all)); });
  return [all, transfer, rank = ranks.rank(), call = mine.call] {
    const ProfilerRange range("control");
    naming_call(rank, call, [&] { transfer->wait(); });
    return ControlExchange(std::move(*all));
  };
}

ControlExchange::ControlExchange(std::vector<ControlMessage> messages)
    : messages_(std::move(messages)), has_passes_(any(continues_pass)), turn_(choose_turn()) {}

std::size_t ControlExchange::choose_turn() const {
  // A rank that serves stays for the next exchange, and one whose pass is over must not: the rank
  // that it serves may go on to wait for it in a collective of the user's.
  auto turn = std::ranges::find_if(messages_, [&](const ControlMessage& m) { return ends(m); });
  if (turn == messages_.end()) {
    turn = std::ranges::min_element(messages_, {}, [](const ControlMessage& m) {
      return std::tuple(urgency_of(m), m.is_at_unit() ? m.engine : 0, m.order);
    });
  }
  return turn - messages_.begin();
}

bool ControlExchange::is_of_one_engine() const {
  return all([&](const ControlMessage& message) { return message.engine == messages_[0].engine; });
}

bool ControlExchange::all_equal(std::uint64_t ControlMessage::*field, int pp_size) const {
  const std::size_t run = messages_.size() / pp_size;
  for (std::size_t rank = 0; rank < messages_.size(); ++rank) {
    if (messages_[rank].*field != messages_[rank / run * run].*field) return false;
  }
  return true;
}

bool ControlExchange::has(Call call) const {
  return std::ranges::find(messages_, call, &ControlMessage::call) != messages_.end();
}

bool ControlExchange::ends(const ControlMessage& message) const {
  if (!message.is_at_end() || has_passes_) return false;
  if (message.call == Call::kEndOfPass || message.expects_backward) return true;
  return !any([&](const ControlMessage& other) {
    const bool has_more = other.unsynced && other.call < Call::kElsewhere;
    return other.expects_backward || (has_more && !message.unsynced);
  });
}

std::int64_t ControlExchange::total_micro_batches(const DeviceMesh& mesh) const {
  std::vector<std::int64_t> totals(mesh.pp_size);
  for (std::size_t rank = 0; rank < messages_.size(); ++rank) {
    const std::int64_t count = messages_[rank].micro_batches;
    if (rank % mesh.tp_size == 0) {
      totals[rank / mesh.dp_size()] += count;
    } else if (count != messages_[rank - 1].micro_batches) {
      throw InvalidInput(concat("tensor-parallel ranks must count the same micro_batches, but two ",
                                "have ", messages_[rank - 1].micro_batches, " and ", count));
    }
  }
  if (are_equal(totals)) return totals[0];
  throw InvalidInput(concat(
      "every pipeline stage must count the same micro_batches, but they have ", join(totals)));
}

bool ControlExchange::has_unscaled_loss(int pp_size) const {
  const std::size_t run = messages_.size() / pp_size;
  std::vector<bool> scaled(run);
  for (std::size_t rank = 0; rank < messages_.size(); ++rank) {
    if (messages_[rank].scaled) scaled[rank % run] = true;
  }
  for (std::size_t rank = 0; rank < messages_.size(); ++rank) {
    if (messages_[rank].saw_backward && !scaled[rank % run]) return true;
  }
  return false;
}

std::vector<std::size_t> ControlExchange::lone_savers() const {
  const std::vector<StateDictUse> uses = mapped(messages_, &ControlMessage::state_dict_use);
  return where(uses, [least = std::ranges::min(uses)](StateDictUse use) { return use != least; });
}

std::size_t ControlExchange::ready_buckets() const {
  return std::ranges::min_element(messages_, {}, &ControlMessage::ready_buckets)->ready_buckets;
}

void ControlExchange::require_one_call() const {
  for (std::size_t rank = 1; rank < messages_.size(); ++rank) {
    if (messages_[rank].call == messages_[0].call) continue;
    throw InvalidInput(concat("rank 0 called ", name_of(messages_[0].call), " while rank ", rank,
                              " called ", name_of(messages_[rank].call),
                              "; every rank must call these, in the same order"));
  }
}

}  // namespace shardwise
