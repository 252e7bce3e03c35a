#include "engine/context/control_exchange.h"

#include "comm/messages.h"
#include "comm/wait.h"
#include "shardwise/error.h"
#include "util/text.h"

namespace shardwise {

std::string_view name_of(Call call) {
  switch (call) {
    case Call::kRound:
    case Call::kBackward:
    case Call::kEndOfBackward:
      return "backward";
    case Call::kForward:
      return "forward";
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

ControlExchange::ControlExchange(Communicator& ranks, const ControlMessage& mine) {
  const CurrentCall call(name_of(mine.call));
  try {
    messages_ = gather_values(ranks, mine);
  } catch (const FailedWait&) {
    throw;
  } catch (const CommunicationError& error) {
    throw CommunicationError(concat("rank ", ranks.rank(), " could not reach the other ranks in ",
                                    name_of(mine.call), ", which every rank must call. ",
                                    error.what()));
  }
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

bool ControlExchange::ends_backward(const ControlMessage& message) const {
  if (message.call != Call::kEndOfBackward || has(Call::kRound) || has_unit()) return false;
  return message.unsynced || !any([](const ControlMessage& other) {
           return other.unsynced &&
                  (other.call == Call::kEndOfBackward || other.call == Call::kRead);
         });
}

std::optional<std::pair<int, Read>> ControlExchange::read_to_serve() const {
  const auto asking = std::ranges::find(messages_, Call::kRead, &ControlMessage::call);
  if (asking == messages_.end()) return std::nullopt;
  // A rank that serves stays for the next exchange, and one whose pass is over must not: the reader
  // may go on to wait for it in a collective of the user's.
  if (any([&](const ControlMessage& message) { return ends_backward(message); })) return {};
  return std::pair(static_cast<int>(asking - messages_.begin()), asking->read);
}

std::int64_t ControlExchange::total_micro_batches(int pp_size) const {
  std::vector<std::int64_t> totals(pp_size);
  for (std::size_t rank = 0; rank < messages_.size(); ++rank) {
    totals[rank * pp_size / messages_.size()] += messages_[rank].micro_batches;
  }
  if (std::ranges::count(totals, totals[0]) == pp_size) return totals[0];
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

const ControlMessage& ControlExchange::leader() const {
  return *std::ranges::find_if(messages_, &ControlMessage::is_at_unit);
}

std::size_t ControlExchange::ready_buckets() const {
  std::size_t ready = leader().ready_buckets;
  for (const ControlMessage& message : messages_) {
    if (message.is_at_unit()) ready = std::min(ready, message.ready_buckets);
  }
  return ready;
}

std::string ControlExchange::unit_mismatch(std::span<const Unit> units) const {
  const auto position = [&](const ControlMessage& message) {
    return concat("rank ", &message - messages_.data(), " is in the ", name_of(message.call),
                  " of ", units[message.unit].name);
  };
  const ControlMessage& first = leader();
  for (const ControlMessage& other : messages_) {
    if (!other.is_at_unit() || (other.call == first.call && other.unit == first.unit)) continue;
    return concat(position(first), " while ", position(other));
  }
  return "";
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
