#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "comm/communicator.h"
#include "comm/wait.h"

namespace shardwise {

/// Enough for the buckets that a TransferWindow has under way.
inline constexpr std::int64_t kSharedBytesPerRank = 8 << 20;

/// What the ranks' own transport knows of them.
struct Job {
  /// Their numbers in the whole job. By default they are all of it.
  std::vector<int> members = {};
  /// Throws if a collective of that transport has failed behind its back, as one on a GPU can.
  std::function<void()> require_intact = {};
};

/// Collective. `inner`, but host memory travels through shared memory if all its ranks are on one
/// host; and likewise in each group that is split off. If there is none to be had, name() says why.
std::shared_ptr<Communicator> with_shared_memory(std::shared_ptr<Communicator> inner,
                                                 const WaitPolicy& policy,
                                                 std::int64_t bytes_per_rank = kSharedBytesPerRank,
                                                 Job job = {});

}  // namespace shardwise
