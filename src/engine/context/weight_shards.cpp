#include "engine/context/weight_shards.h"

#include <algorithm>
#include <set>
#include <utility>

#include "util/lists.h"

namespace shardwise {
namespace {

FullTensorOf lookup_in(const FullTensors& full) {
  return [&full](std::size_t tensor) {
    return full.contains(tensor) ? full.at(tensor) : TensorView{};
  };
}

}  // namespace

void WeightShards::follow_layout() {
  const bool is_first = shards_.empty();
  shards_.resize(units_.size());
  const auto is_newly_placed = [&](std::size_t tensor) {
    return std::ranges::any_of(table_.buckets_of(tensor), [&](std::size_t bucket) {
      return !bucket_shards_.contains(bucket);
    });
  };
  for (std::size_t unit = 0; unit < units_.size(); ++unit) {
    const std::vector<std::size_t>& tensors = units_[unit].tensors;
    if (!is_first && std::ranges::none_of(tensors, is_newly_placed)) continue;
    FullTensors full = is_first ? FullTensors{} : copy_of(unit);
    for (std::size_t i = 0; is_first && i < tensors.size(); ++i) {
      full[tensors[i]] = table_.take_weight(tensors[i]);
    }
    lay_out(unit);
    keep(unit, full);
  }
}

void WeightShards::lay_out(std::size_t unit) {
  std::set<std::size_t> buckets;
  std::vector<TensorExtent> frozen;
  for (const std::size_t tensor : units_[unit].tensors) {
    buckets.insert(table_.buckets_of(tensor).begin(), table_.buckets_of(tensor).end());
    if (table_.is_placed(tensor)) continue;
    frozen.push_back({tensor, table_[tensor].weight.size, table_.dtypes(tensor)});
  }
  const auto add_shard = [&](const Bucket& layout) {
    TensorView values = backend_.allocate_state(layout.dtypes.compute, mine(layout).size);
    shards_[unit].push_back({layout, values});
    return values;
  };
  shards_[unit].clear();
  for (const std::size_t bucket : buckets)
    bucket_shards_[bucket] = add_shard(table_.buckets()[bucket]);
  std::ranges::sort(frozen, std::greater(), &TensorExtent::tensor);
  for (const Bucket& b : plan_buckets(frozen, plan_.mesh.dp_size(), plan_.bucket_size))
    add_shard(b);
}

TensorView WeightShards::shard(std::size_t bucket) const {
  const auto found = bucket_shards_.find(bucket);
  return found == bucket_shards_.end() ? TensorView{} : found->second;
}

std::vector<WeightPiece> WeightShards::pieces_of(std::size_t tensor) const {
  std::vector<WeightPiece> pieces;
  for (const Shard& shard : shards_[table_.unit_of(tensor).value()]) {
    for (const Segment& segment : shard.layout.segments_in(mine(shard.layout))) {
      if (segment.tensor != tensor) continue;
      pieces.push_back({segment.begin, place_of(shard.values, segment)});
    }
  }
  return pieces;
}

std::vector<Bucket> WeightShards::layouts() const {
  std::vector<Bucket> all;
  for (const std::vector<Shard>& unit : shards_) {
    for (const Shard& shard : unit) all.push_back(shard.layout);
  }
  return all;
}

void WeightShards::all_gather(std::size_t unit, const FullTensors& full) {
  TransferWindow window;
  for (const Shard& s : shards_[unit]) {
    window.push(all_gather_.receive(all_gather_.start(s.layout, s.values), lookup_in(full)));
  }
  window.drain();
}

WeightShards::Messages WeightShards::start_all_gather(std::size_t unit) {
  return mapped(shards_[unit],
                [&](const Shard& s) { return all_gather_.start(s.layout, s.values); });
}

void WeightShards::finish_all_gather(Messages& messages, const FullTensors& full) {
  for (auto& message : messages) all_gather_.receive(std::move(message), lookup_in(full))->wait();
}

void WeightShards::keep(std::size_t unit, const FullTensors& full) {
  note_edit();
  for (const auto& [layout, values] : shards_[unit]) {
    backend_.copy(reversed(unpacking(layout, mine(layout), values, lookup_in(full))));
  }
}

FullTensors WeightShards::copy_of(std::size_t unit) {
  FullTensors full;
  for (const std::size_t tensor : units_[unit].tensors) {
    full[tensor] = backend_.allocate(table_[tensor].weight.dtype, table_[tensor].weight.size);
  }
  all_gather(unit, full);
  return full;
}

std::int64_t WeightShards::bytes() const {
  const auto bytes = [](const Shard& shard) { return shard.values.bytes(); };
  return sum_over(shards_, [&](const std::vector<Shard>& unit) { return sum_over(unit, bytes); });
}

}  // namespace shardwise
