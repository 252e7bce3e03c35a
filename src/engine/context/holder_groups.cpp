#include "engine/context/holder_groups.h"

#include "util/lists.h"

namespace shardwise {

std::shared_ptr<Communicator> subgroup(const std::shared_ptr<Communicator>& parent,
                                       std::vector<int> members) {
  if (members.size() == 1) return single_rank();
  if (std::ssize(members) == parent->size()) return parent;
  for (int& member : members) member %= parent->size();
  return parent->split(members);
}

HolderGroups HolderGroups::connect(const Holders& holders,
                                   const std::shared_ptr<Communicator>& stage) {
  HolderGroups groups;
  groups.all = subgroup(stage, holders.by_slice[holders.slice]);
  groups.shard = subgroup(groups.all, holders.mesh.group(kDpShard));
  groups.replicate = subgroup(groups.all, holders.mesh.group(kDpReplicate));
  const std::vector<Holders::Member> copy = holders.copy(holders.mesh.replicate_rank());
  groups.copy = holders.by_slice.size() == 1
                    ? groups.shard
                    : subgroup(stage, mapped(copy, &Holders::Member::rank));
  return groups;
}

}  // namespace shardwise
