// These move optimizer state into and out of one rank, with no communication.
#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>

#include "engine/state/checkpointable.h"

namespace shardwise {

/// Each of a tensor's arrays is held as runs of elements, keyed by the index of their first.
struct TensorState {
  StepCounts counts;
  std::map<std::string, std::map<std::int64_t, TensorView>, std::less<>> arrays;
};

using TensorStates = std::map<std::string, TensorState>;

/// This is one rank's state_dict. It fits a rank with the same `layout`, and any other with the
/// same `signature` that needs no more than it holds.
struct LocalState {
  std::string layout;
  TensorStates tensors;
  OverflowGuard::State guard;
  Scalars scalars;
  /// This identifies the optimizer and its parameters, whatever the ranks.
  std::string signature;
  /// These tensors have been trainable. Under a custom optimizer, another rank has the state of
  /// those that are also in `elsewhere`.
  std::set<std::string> trained;
  std::set<std::string> elsewhere;
};

/// The views share memory with the engine, but are copies of state that is on disk.
LocalState local_state(Checkpointable& engine);

/// Throws InvalidInput, before it changes anything, unless `saved` fits this rank.
void restore_local_state(Checkpointable& engine, const LocalState& saved);

/// Replaces the rule's state by this rank's shard of `states`, whose runs may cover more than that.
/// Throws InvalidInput, before it changes anything, if they cover less. With `keep_masters`, a
/// master that `states` lack stays as it is.
void adopt_state(Checkpointable& engine, const TensorStates& states, bool keep_masters);

}  // namespace shardwise
