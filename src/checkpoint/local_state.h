// These move optimizer state into and out of one rank, with no communication.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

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

/// This records what a user did to one tensor's entry in a built-in optimizer's `state`.
struct StateEdit {
  std::size_t tensor = 0;
  /// The entry was removed, so the tensor's state and step count start anew.
  bool reset = false;
  std::optional<std::int64_t> updates;
  /// An array is either replaced by full fp32 values, or multiplied by a factor.
  std::map<std::string, TensorView, std::less<>> values;
  std::map<std::string, float, std::less<>> factors;
};

/// The views share memory with the engine, but are copies of state that is on disk.
LocalState local_state(Checkpointable& engine);

/// Throws InvalidInput, before it changes anything, unless `saved` fits this rank.
void restore_local_state(Checkpointable& engine, const LocalState& saved);

/// This is what all ranks know of a tensor's state.
struct TensorOutline {
  StepCounts counts;
  std::vector<std::string> arrays;
  /// Only a tensor that has been trainable can have arrays.
  bool is_placed = false;
};

std::vector<TensorOutline> state_outline(Checkpointable& engine);

/// Every rank must make the same edits before its next step, which checks that they did.
/// Throws InvalidInput, before it changes anything, for one that cannot be made.
void edit_state(Checkpointable& engine, const std::vector<StateEdit>& edits);

/// Replaces the rule's state by this rank's shard of `states`, whose runs may cover more than that.
/// Throws InvalidInput, before it changes anything, if they cover less. With `keep_masters`, a
/// master that `states` lack stays as it is.
void adopt_state(Checkpointable& engine, const TensorStates& states, bool keep_masters);

/// Takes this rank's part of these full fp32 masters, by tensor. Returns the tensors that have no
/// master to take one, since they have not been trainable yet.
std::vector<std::size_t> adopt_masters(Checkpointable& engine,
                                       const std::map<std::size_t, TensorView>& masters);

/// Does the same for masters that are nowhere whole. The source returns `size` fp32 elements.
using MasterSource =
    std::function<TensorView(std::size_t tensor, std::int64_t begin, std::int64_t size)>;
std::vector<std::size_t> read_masters(Checkpointable& engine, const std::set<std::size_t>& tensors,
                                      const MasterSource& source);

}  // namespace shardwise
