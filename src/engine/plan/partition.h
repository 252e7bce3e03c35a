#pragma once

#include <cstddef>
#include <optional>
#include <string>
#include <vector>

namespace shardwise {

/// Tensors that stage 3 gathers together.
struct Unit {
  /// For messages, such as "'blocks.3'".
  std::string name;
  /// The unit that it lies in, which comes earlier. The first unit, the root, has none.
  std::optional<std::size_t> parent;
  std::vector<std::size_t> tensors;
};

/// A weight of which several pipeline stages have a copy.
struct TiedWeight {
  /// In ascending order.
  std::vector<int> pp_stages;
  /// This stage's copy, if it has one.
  std::optional<std::size_t> tensor;
};

/// How the model is cut up, apart from the shards that data parallelism makes.
struct Partition {
  /// For stage 3, in the order of the forward pass. A tensor in no unit stays whole.
  std::vector<Unit> units;
  /// The ranks are this many equal runs, each of which holds another part of the model.
  int pp_size = 1;
  /// Every stage lists them all, in one order.
  std::vector<TiedWeight> tied;
};

}  // namespace shardwise
