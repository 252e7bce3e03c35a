#include "engine/state/optimizer_state.h"

#include <algorithm>

#include "comm/messages.h"
#include "util/digest.h"
#include "util/lists.h"
#include "util/text.h"

namespace shardwise {

std::vector<StateSpec> StateSpec::of(std::span<const std::string> names, int bits) {
  return mapped(names, [&](const std::string& array) {
    return StateSpec{array, state_encoding(array, bits)};
  });
}

Range held_range(const TensorTable& table, std::size_t bucket, Cut cut) {
  return cut == Cut::kSubshards ? table.subshard(bucket) : table.shard(bucket);
}

std::vector<Segment> held_segments(const TensorTable& table, Cut cut) {
  std::vector<Segment> all;
  for (std::size_t bucket = 0; bucket < table.buckets().size(); ++bucket) {
    extend(all, table.buckets()[bucket].segments_in(held_range(table, bucket, cut)));
  }
  return all;
}

void OptimizerState::note_edit(std::size_t tensor, std::string_view array,
                               std::optional<float> factor) {
  Edit& edit = edits_[{tensor, std::string(array)}];
  edit = factor ? Edit{edit.replaced && *factor != 0, edit.factor * *factor} : Edit{true, 1};
}

std::string OptimizerState::history(std::size_t tensors) {
  std::vector<StepCounts> all;
  std::int64_t step = 0;
  for (std::size_t tensor = 0; tensor < tensors; ++tensor) {
    step = std::max(step, all.emplace_back(counts(tensor)).updates);
  }
  std::uint64_t hash = digest(letters_of(all));
  for (const auto& [where, edit] : edits_) {
    hash = digest(concat(where.first, where.second, edit.replaced, " ", edit.factor), hash);
  }
  return concat("optimizer state at step ", step, edits_.empty() ? "" : ", edited", " (hash ",
                std::hex, hash, ")");
}

void reserve_on_all_ranks(EngineContext& context, OptimizerState& state) {
  if (context.plan.placement.offload != Offload::kDisk) return;
  try_on_all_ranks(*context.world, [&] { state.reserve(); });
}

void require_state_intact(EngineContext& context, const OptimizerState& state) {
  context.shards.require_intact();
  if (context.plan.placement.offload != Offload::kDisk) return;
  context.coordinator.fail_if_any(state.failure());
}

}  // namespace shardwise
