#pragma once

#include <memory>
#include <vector>

#include "comm/communicator.h"
#include "engine/plan/splits.h"

namespace shardwise {

/// These are this rank's process groups for the tensors of one Holders.
struct HolderGroups {
  /// This has the holders of this rank's slice, of which the next two are parts.
  std::shared_ptr<Communicator> all;
  std::shared_ptr<Communicator> shard;
  std::shared_ptr<Communicator> replicate;
  /// This has the ranks of Holders::copy().
  std::shared_ptr<Communicator> copy;

  /// Collective in the pipeline `stage`.
  static HolderGroups connect(const Holders& holders, const std::shared_ptr<Communicator>& stage);
};

/// Collective. `members` are ranks of `parent`; of a pipeline stage, they may count in the world.
std::shared_ptr<Communicator> subgroup(const std::shared_ptr<Communicator>& parent,
                                       std::vector<int> members);

}  // namespace shardwise
