#pragma once

#include <cstddef>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "layout/split.h"

namespace shardwise {

/// A unit is the tensors that stage 3 all-gathers together, like an FSDP unit.
struct Unit {
  /// Messages use this name, such as "'blocks.3'".
  std::string name;
  /// The enclosing unit comes earlier in the list. The first unit, the root, has none.
  std::optional<std::size_t> parent;
  std::vector<std::size_t> tensors;
};

/// Several pipeline stages have a copy of this weight.
struct TiedWeight {
  /// They are in ascending order.
  std::vector<int> pp_stages;
  /// This is the copy in this rank's pipeline stage, if there is one.
  std::optional<std::size_t> tensor;
};

/// This rank has the slice of this number.
struct LocalSplit {
  Split split;
  int slice = 0;
};

/// This says how the model is cut up, apart from the shards that data parallelism makes.
struct Partition {
  /// Stage 3 lists these in the order of the forward pass. A tensor in no unit stays unsharded.
  std::vector<Unit> units;
  /// The ranks form this many pipeline stages, each an equal run of them.
  int pp_size = 1;
  /// Every pipeline stage lists them all, in one order.
  std::vector<TiedWeight> tied;
  /// Each optimizer has the parameter groups from its first up to the next one's.
  std::vector<int> first_groups = {0};
  /// See DeviceMesh::tp_size.
  int tp_size = 1;
  /// This has the split tensors by name.
  std::map<std::string, LocalSplit, std::less<>> splits = {};
};

}  // namespace shardwise
