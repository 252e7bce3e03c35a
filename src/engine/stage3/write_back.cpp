#include "engine/stage3/write_back.h"

#include <algorithm>
#include <cstring>
#include <set>

#include "backend/host_values.h"
#include "comm/messages.h"
#include "util/lists.h"

namespace shardwise {
namespace {

constexpr std::uint64_t kNotEdited = 0;

void take_changes(const TensorView& merged, const TensorView& before, const TensorView& after) {
  const std::int64_t width = item_size(merged.dtype);
  for (std::int64_t at = 0; at < merged.bytes(); at += width) {
    const std::byte* value = static_cast<const std::byte*>(after.data) + at;
    if (std::memcmp(value, static_cast<const std::byte*>(before.data) + at, width) == 0) continue;
    std::memcpy(static_cast<std::byte*>(merged.data) + at, value, width);
  }
}

/// Collective. Merges the versions of a tensor that the `editors` have. This rank has `mine`.
void merge(EngineContext& context, std::size_t tensor, const TensorView& mine,
           const std::vector<int>& editors) {
  Backend& backend = *context.backend;
  Communicator& holders = *context.groups_of_tensor(tensor).all;
  const std::vector<Range> pieces = context.shards.pieces_of(tensor);
  const std::vector<TensorView> before = mapped(pieces, [&](Range piece) {
    return host_copy(backend, context.shards.open_piece(tensor, piece, Access::kRead));
  });
  const std::vector<TensorView> merged =
      mapped(before, [&](const TensorView& values) { return host_copy(backend, values); });
  const TensorView& weight = context.table[tensor].weight;
  const TensorView received = backend.allocate(weight.dtype, weight.size);
  for (std::size_t turn = editors.size(); turn-- > 0;) {
    const TensorView& theirs = editors[turn] == holders.rank() ? mine : received;
    broadcast_tensors(holders, {&theirs, 1}, {&editors[turn], 1});
    for (std::size_t i = 0; i < pieces.size(); ++i) {
      const TensorView part = theirs.slice(pieces[i].begin, pieces[i].size);
      take_changes(merged[i], before[i], host_copy(backend, part));
    }
  }
  for (std::size_t i = 0; i < pieces.size(); ++i) {
    backend.copy_one(context.shards.open_piece(tensor, pieces[i], Access::kUpdate), merged[i]);
  }
  context.shards.note_edit();
}

/// Returns the first rank with each version of a tensor, from each rank's digest of it.
std::vector<int> distinct_editors(const std::vector<std::uint64_t>& digests) {
  std::set<std::uint64_t> seen = {kNotEdited};
  std::vector<int> editors;
  for (std::size_t rank = 0; rank < digests.size(); ++rank) {
    if (seen.insert(digests[rank]).second) editors.push_back(static_cast<int>(rank));
  }
  return editors;
}

}  // namespace

WriteBack write_back(EngineContext& context, const UnitEdits& edits, std::optional<int> only_rank) {
  const std::vector<std::size_t>& tensors = context.partition.units[edits.unit].tensors;
  std::vector<std::uint64_t> mine(tensors.size(), kNotEdited);
  for (const std::size_t position : edits.edited) {
    mine[position] = digest_of(*context.backend, edits.full.at(tensors[position]));
  }
  const std::vector<std::uint64_t> all = gather_lists(*context.dp_group, mine);

  WriteBack done;
  FullTensors outdated;
  for (std::size_t position = 0; position < tensors.size(); ++position) {
    std::vector<std::uint64_t> digests;
    for (std::size_t at = position; at < all.size(); at += tensors.size())
      digests.push_back(all[at]);
    const bool is_edited = std::ranges::count(digests, kNotEdited) < std::ssize(digests);
    if (!is_edited || (only_rank && digests[*only_rank] == kNotEdited)) continue;
    done.positions.push_back(position);
    done.was_on_all_ranks &= !contains(digests, kNotEdited);

    const std::size_t tensor = tensors[position];
    const TensorView full = edits.full.contains(tensor) ? edits.full.at(tensor) : TensorView{};
    const Holders& holders = context.table.splits().holders[context.table.holders_of(tensor)];
    const auto digests_of = [&](const std::vector<int>& ranks) {
      return mapped(ranks, [&](int rank) { return digests[rank]; });
    };
    const auto agree = [&](const std::vector<int>& ranks) { return are_equal(digests_of(ranks)); };
    // Outside a pass, an edit that rank 0 lacks is undone even where all holders of a slice made
    // it.
    const bool is_undone = only_rank && *only_rank != 0 && contains(digests, kNotEdited);
    const std::vector<std::uint64_t> own = digests_of(holders.by_slice[holders.slice]);
    if (!is_undone && std::ranges::all_of(holders.by_slice, agree)) {
      if (own[0] != kNotEdited) context.shards.keep(edits.unit, {{tensor, full}});
      continue;
    }
    std::vector<int> editors = distinct_editors(own);
    if (only_rank) editors.assign(*only_rank == 0 && own[0] != kNotEdited ? 1 : 0, 0);
    merge(context, tensor, full, editors);
    outdated[tensor] = full;
  }
  if (!outdated.empty()) context.shards.all_gather(edits.unit, outdated);
  return done;
}

}  // namespace shardwise
