#include "engine/context/control_exchange.h"

#include <algorithm>

#include "comm/messages.h"
#include "comm/wait.h"
#include "shardwise/error.h"
#include "util/text.h"

namespace shardwise {
namespace {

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
    case Call::kPublish:
      return "the end of the optimizer's own step";
    case Call::kSave:
      return "save";
    case Call::kLoad:
      return "load";
    case Call::kOpen:
      return "gathered or close";
    case Call::kKeep:
      return "the end of gathered";
  }
  return "an unknown function";
}

}  // namespace

RollCall::RollCall(Communicator& ranks, const Header& mine) {
  const CurrentCall call(name_of(mine.call));
  try {
    headers_ = gather_values(ranks, mine);
  } catch (const FailedWait&) {
    throw;
  } catch (const CommunicationError& error) {
    throw CommunicationError(concat("rank ", ranks.rank(), " waited in vain in ",
                                    name_of(mine.call), ", which every rank must call. ",
                                    error.what()));
  }
}

bool RollCall::any(bool Header::*flag) const { return std::ranges::any_of(headers_, flag); }

bool RollCall::all_equal(std::uint64_t Header::*field, int stages) const {
  const std::size_t run = headers_.size() / stages;
  for (std::size_t rank = 0; rank < headers_.size(); ++rank) {
    if (headers_[rank].*field != headers_[rank / run * run].*field) return false;
  }
  return true;
}

bool RollCall::has(Call call) const {
  return std::ranges::find(headers_, call, &Header::call) != headers_.end();
}

bool RollCall::has_unit() const { return std::ranges::any_of(headers_, &Header::is_at_unit); }

std::int64_t RollCall::total_micro_batches(int stages) const {
  std::vector<std::int64_t> totals(stages);
  for (std::size_t rank = 0; rank < headers_.size(); ++rank) {
    totals[rank * stages / headers_.size()] += headers_[rank].micro_batches;
  }
  if (std::ranges::count(totals, totals[0]) == stages) return totals[0];
  throw InvalidInput(concat(
      "every pipeline stage must count the same micro_batches, but they have ", join(totals)));
}

double RollCall::total_loss() const {
  double total = 0;
  for (const Header& header : headers_) total += header.loss;
  return total;
}

bool RollCall::has_unscaled_loss(int stages) const {
  const std::size_t run = headers_.size() / stages;
  std::vector<bool> scaled(run);
  for (std::size_t rank = 0; rank < headers_.size(); ++rank) {
    if (headers_[rank].scaled) scaled[rank % run] = true;
  }
  for (std::size_t rank = 0; rank < headers_.size(); ++rank) {
    if (headers_[rank].saw_backward && !scaled[rank % run]) return true;
  }
  return false;
}

std::vector<int> RollCall::lone_savers() const {
  const StateDictUse least = std::ranges::min(headers_, {}, &Header::state_dict_use).state_dict_use;
  std::vector<int> ranks;
  for (int rank = 0; rank < std::ssize(headers_); ++rank) {
    if (headers_[rank].state_dict_use != least) ranks.push_back(rank);
  }
  return ranks;
}

const Header& RollCall::leader() const {
  return *std::ranges::find_if(headers_, &Header::is_at_unit);
}

std::size_t RollCall::ready_buckets() const {
  std::size_t ready = leader().ready_buckets;
  for (const Header& header : headers_) {
    if (header.is_at_unit()) ready = std::min(ready, header.ready_buckets);
  }
  return ready;
}

std::string RollCall::unit_mismatch(std::span<const Unit> units) const {
  const auto whereabouts = [&](const Header& header) {
    return concat("rank ", &header - headers_.data(), " is in the ", name_of(header.call), " of ",
                  units[header.unit].name);
  };
  const Header& first = leader();
  for (const Header& other : headers_) {
    if (!other.is_at_unit() || (other.call == first.call && other.unit == first.unit)) continue;
    return concat(whereabouts(first), " while ", whereabouts(other));
  }
  return "";
}

void RollCall::require_one_call() const {
  for (std::size_t rank = 1; rank < headers_.size(); ++rank) {
    if (headers_[rank].call == headers_[0].call) continue;
    throw InvalidInput(concat("rank 0 called ", name_of(headers_[0].call), " while rank ", rank,
                              " called ", name_of(headers_[rank].call),
                              "; every rank must call these, in the same order"));
  }
}

}  // namespace shardwise
