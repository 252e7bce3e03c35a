// Ranks as threads of this process, over a transport that is as strict as its contract allows:
//
// - what a collective receives is NaN until that rank has waited for it;
// - changing what it sends before the wait is an error;
// - so is meeting another kind or size of collective on another rank;
// - device memory is read and written in the order of the device's work, as NCCL would.
#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <type_traits>
#include <vector>

#include "comm/communicator.h"

namespace shardwise::test {

using Ranks = std::shared_ptr<Communicator>;

inline constexpr std::chrono::milliseconds kTimeout = std::chrono::seconds(60);

/// Runs `work` once per rank. A rank that returns or throws has left, so waits for it fail at once.
/// Rethrows the first exception, preferring a cause to the CommunicationErrors that follow from it.
void for_each_rank(int count, const std::function<void(const Ranks&)>& work,
                   std::chrono::milliseconds timeout = kTimeout);

/// As for_each_rank, and returns what each rank returned.
template <class Work>
auto run_on_ranks(int count, const Work& work, std::chrono::milliseconds timeout = kTimeout) {
  using Result = std::invoke_result_t<Work, const Ranks&>;
  static_assert(!std::is_same_v<Result, bool>, "threads cannot share a std::vector<bool>");
  std::vector<Result> results(count);
  for_each_rank(
      count, [&](const Ranks& ranks) { results[ranks->rank()] = work(ranks); }, timeout);
  return results;
}

}  // namespace shardwise::test
