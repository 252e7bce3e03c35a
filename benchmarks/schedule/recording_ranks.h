#pragma once

#include <memory>

#include "comm/communicator.h"
#include "schedule/trace.h"

namespace shardwise::schedule {

/// Returns rank 0 of a process group that only records. The other ranks lie on nodes of
/// kRanksPerNode, and every message that they send in host memory is the same as this rank's.
std::shared_ptr<Communicator> recording_ranks(Trace& trace, int ranks);

}  // namespace shardwise::schedule
