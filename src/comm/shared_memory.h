#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "comm/communicator.h"
#include "comm/wait.h"

namespace shardwise {

/// This is enough for the buckets that a TransferWindow has in flight.
inline constexpr std::int64_t kSharedBytesPerRank = 8 << 20;

/// The inner transport supplies this.
struct Job {
  /// These are the ranks' numbers in the world. By default the ranks are the whole world.
  std::vector<int> members = {};
  /// Throws if a collective of that transport has failed asynchronously, as one on a GPU can.
  std::function<void()> require_intact = {};
};

/// Collective. Wraps `inner` so that CPU tensors go through shared memory if all its ranks are on
/// one node, and likewise in each subgroup. If there is no shared memory, name() says why.
std::shared_ptr<Communicator> with_shared_memory(std::shared_ptr<Communicator> inner,
                                                 const WaitPolicy& policy,
                                                 std::int64_t bytes_per_rank = kSharedBytesPerRank,
                                                 Job job = {});

}  // namespace shardwise
