#pragma once

#include "comm/communicator.h"

namespace shardwise {

/// This says how the ranks are distributed over machines.
struct Nodes {
  int count = 1;
  int most_ranks_on_one = 1;
  /// The cores that this process may use are divided by the ranks that may use the same ones.
  int cores_for_this_rank = 1;
};

/// Collective.
Nodes survey_nodes(Communicator& ranks);

}  // namespace shardwise
