#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "comm/communicator.h"
#include "comm/wait.h"

namespace shardwise {

/// This is enough for the buckets that a TransferWindow has in flight.
inline constexpr std::int64_t kSharedBytesPerRank = 8 << 20;

/// Collective. Wraps `inner` so that CPU tensors go through shared memory if all its ranks are on
/// one node, and likewise in each subgroup. If there is no shared memory, name() says why.
/// Errors name the ranks by `members`, their numbers in the world. By default they are the world.
std::shared_ptr<Communicator> with_shared_memory(std::shared_ptr<Communicator> inner,
                                                 const WaitPolicy& policy,
                                                 std::int64_t bytes_per_rank = kSharedBytesPerRank,
                                                 std::vector<int> members = {});

}  // namespace shardwise
