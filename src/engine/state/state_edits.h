// The frontend looks at and changes the optimizer's state through these, between steps.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "engine/state/checkpointable.h"

namespace shardwise {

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

/// Takes this rank's part of these full fp32 masters, by tensor. Returns the tensors that have no
/// master to take one, since they have not been trainable yet. It is collective where a custom
/// optimizer has split tensors.
std::vector<std::size_t> adopt_masters(Checkpointable& engine,
                                       const std::map<std::size_t, TensorView>& masters);

/// Does the same for masters that are nowhere whole. The source returns `size` fp32 elements.
using MasterSource =
    std::function<TensorView(std::size_t tensor, std::int64_t begin, std::int64_t size)>;
std::vector<std::size_t> read_masters(Checkpointable& engine, const std::set<std::size_t>& tensors,
                                      const MasterSource& source);

}  // namespace shardwise
