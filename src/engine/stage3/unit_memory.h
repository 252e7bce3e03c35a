#pragma once

#include <cstddef>
#include <vector>

#include "shardwise/tensor.h"

namespace shardwise {

/// The frontend implements this for stage 3, since it has the memory for a unit's full weights.
/// Every list is in the order of the unit's tensors.
class UnitMemory {
 public:
  virtual ~UnitMemory() = default;

  /// Returns the memory of the unit's tensors, allocated if it was released.
  virtual std::vector<TensorView> memory(std::size_t unit) = 0;

  /// Returns false, and frees nothing, if something still needs the unit where it is.
  virtual bool release(std::size_t unit) = 0;

  /// Between its uses a unit may still be in memory, but what works must not depend on that.
  virtual void set_readable(std::size_t /*unit*/, bool /*readable*/) {}

  /// Returns the positions of the tensors that the user has changed.
  virtual std::vector<std::size_t> edited(std::size_t /*unit*/) { return {}; }

  /// The tensors at these positions now hold what the shards do.
  virtual void mark_saved(std::size_t /*unit*/, const std::vector<std::size_t>& /*positions*/) {}
};

}  // namespace shardwise
