#include "engine/plan/splits.h"

#include <algorithm>

#include "shardwise/error.h"
#include "util/text.h"

namespace shardwise {

Holders Holders::all_ranks(const DeviceMesh& stage) {
  return of(std::vector<int>(stage.dp_size()), 1, stage);
}

Holders Holders::of(std::span<const int> slice_by_rank, std::size_t slices,
                    const DeviceMesh& stage) {
  Holders holders{std::vector<std::vector<int>>(slices), slice_by_rank[stage.dp_rank()], {}};
  for (int rank = 0; rank < stage.dp_size(); ++rank) {
    holders.by_slice.at(slice_by_rank[rank]).push_back(rank);
  }
  const std::vector<int>& first = holders.by_slice.front();
  const auto is_as_many = [&](const std::vector<int>& ranks) {
    return ranks.size() == first.size();
  };
  if (!std::ranges::all_of(holders.by_slice, is_as_many)) {
    throw InvalidInput("has slices that are on different numbers of ranks");
  }

  // A slice is sharded within the stage's shard groups, so that hybrid sharding stays in its nodes.
  const auto group_of = [&](int rank) { return rank / stage.shard_size; };
  const auto size = static_cast<int>(std::ranges::count(first, group_of(first[0]), group_of));
  for (const std::vector<int>& ranks : holders.by_slice) {
    for (std::size_t i = 1; i <= ranks.size(); ++i) {
      const bool ends_group = i == ranks.size() || group_of(ranks[i]) != group_of(ranks[i - 1]);
      if (ends_group == (i % size == 0)) continue;
      throw InvalidInput("lies unevenly in the shard groups; pass another shard_group_size");
    }
  }
  const std::vector<int>& own = holders.by_slice[holders.slice];
  holders.mesh = {
      .replicate_size = static_cast<int>(own.size()) / size,
      .shard_size = size,
      .world_rank = static_cast<int>(std::ranges::find(own, stage.dp_rank()) - own.begin())};
  return holders;
}

std::vector<Holders::Member> Holders::copy(int replica) const {
  std::vector<Member> members;
  for (int number = 0; number < std::ssize(by_slice); ++number) {
    for (int i = 0; i < mesh.shard_size; ++i) {
      members.push_back({by_slice[number][replica * mesh.shard_size + i], number, i});
    }
  }
  std::ranges::sort(members, {}, &Member::rank);
  return members;
}

Splits Splits::of(const Partition& partition, std::span<const int> numbers,
                  const DeviceMesh& stage) {
  Splits all{{Holders::all_ranks(stage)}};
  std::map<std::pair<std::size_t, std::vector<int>>, std::size_t> known;
  for (const auto& [name, local] : partition.splits) {
    std::vector<int> by_rank;
    for (std::size_t at = all.tensors.size(); at < numbers.size(); at += partition.splits.size()) {
      by_rank.push_back(numbers[at]);
    }
    try {
      local.split.check();
      std::vector<Slice> slices = Slice::all_of(local.split);
      const auto [found, is_new] = known.try_emplace({slices.size(), by_rank}, all.holders.size());
      if (is_new) all.holders.push_back(Holders::of(by_rank, slices.size(), stage));
      all.tensors[name] = {local.split, std::move(slices), found->second, local.slice};
    } catch (const InvalidInput& error) {
      throw InvalidInput(concat("'", name, "' ", error.what()));
    }
  }
  return all;
}

const SplitTensor* Splits::find(std::string_view name) const {
  const auto found = tensors.find(name);
  return found == tensors.end() ? nullptr : &found->second;
}

}  // namespace shardwise
