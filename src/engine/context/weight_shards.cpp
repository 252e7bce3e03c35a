#include "engine/context/weight_shards.h"

#include <algorithm>
#include <array>
#include <set>
#include <utility>

namespace shardwise {
namespace {

/// `{whole, flat}` for what `range` of a bucket holds of `wholes`.
std::vector<Copy> unpacking(const Bucket& layout, Range range, const TensorView& flat,
                            const FullTensors& full) {
  std::vector<Copy> copies;
  for (const Segment& segment : layout.segments_in(range)) {
    const auto whole = full.find(segment.tensor);
    if (whole == full.end() || whole->second.data == nullptr) continue;
    copies.push_back({elements_of(whole->second, segment), place_of(flat, segment)});
  }
  return copies;
}

}  // namespace

WeightShards::WeightShards(const Plan& plan, TensorTable& table, Backend& backend, BufferPool& buffers,
                           Communicator& shard_group, std::span<const Unit> units)
    : plan_(plan),
      table_(table),
      backend_(backend),
      buffers_(buffers),
      shard_group_(shard_group),
      units_(units) {}

Range WeightShards::mine(const Bucket& layout) const {
  return layout.share(plan_.mesh.shard_rank(), plan_.mesh.shard_size);
}

WeightShards::Shard WeightShards::make_shard(Bucket layout) {
  TensorView values = backend_.allocate_state(layout.dtype, mine(layout).size);
  return {std::move(layout), std::move(values)};
}

void WeightShards::follow_layout() {
  const bool is_first = shards_.empty();
  shards_.resize(units_.size());
  const auto is_newly_placed = [&](std::size_t tensor) {
    return std::ranges::any_of(table_.buckets_of(tensor),
                               [&](std::size_t bucket) { return !bucket_shards_.contains(bucket); });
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
    const TensorView& weight = table_[tensor].weight;
    if (!table_.is_placed(tensor)) frozen.push_back({tensor, weight.size, weight.dtype});
  }
  std::vector<Shard>& shards = shards_[unit];
  shards.clear();
  for (const std::size_t bucket : buckets) {
    bucket_shards_[bucket] = shards.emplace_back(make_shard(table_.buckets()[bucket])).values;
  }
  for (Bucket& layout : plan_buckets(frozen, plan_.mesh.shard_size, plan_.bucket_size)) {
    shards.push_back(make_shard(std::move(layout)));
  }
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

WeightShards::Arrival WeightShards::start(const Shard& shard) {
  if (shard_group_.size() == 1) return {shard.layout, shard.values, nullptr};
  const TensorView message = buffers_.take(shard.layout.dtype, shard.layout.size);
  const Range range = mine(shard.layout);
  backend_.copy(std::array{Copy{message.slice(range.begin, range.size), shard.values}});
  return {shard.layout, message, shard_group_.all_gather(message)};
}

void WeightShards::unpack(const Bucket& layout, const TensorView& message, const FullTensors& full) {
  backend_.copy(unpacking(layout, {0, layout.size}, message, full));
}

void WeightShards::gather(std::size_t unit, const FullTensors& full) {
  TransferWindow window;
  for (const Shard& shard : shards_[unit]) {
    Arrival arrival = start(shard);
    const auto on_arrival = [&, message = arrival.message] {
      unpack(shard.layout, message, full);
    };
    arrival.transfer ? window.push(std::move(arrival.transfer), on_arrival) : on_arrival();
  }
  window.drain();
}

std::vector<WeightShards::Arrival> WeightShards::start_gather(std::size_t unit) {
  std::vector<Arrival> arrivals;
  for (const Shard& shard : shards_[unit]) arrivals.push_back(start(shard));
  return arrivals;
}

void WeightShards::finish_gather(const std::vector<Arrival>& arrivals, const FullTensors& full) {
  for (const Arrival& arrival : arrivals) {
    if (arrival.transfer) arrival.transfer->wait();
    unpack(arrival.layout, arrival.message, full);
  }
}

void WeightShards::keep(std::size_t unit, const FullTensors& full) {
  note_edit();
  for (const Shard& shard : shards_[unit]) {
    backend_.copy(reversed(unpacking(shard.layout, mine(shard.layout), shard.values, full)));
  }
}

FullTensors WeightShards::copy_of(std::size_t unit) {
  FullTensors full;
  for (const std::size_t tensor : units_[unit].tensors) {
    full[tensor] = backend_.allocate(table_[tensor].weight.dtype, table_[tensor].weight.size);
  }
  gather(unit, full);
  return full;
}

std::int64_t WeightShards::bytes() const {
  std::int64_t total = 0;
  for (const std::vector<Shard>& unit : shards_) {
    for (const Shard& shard : unit) total += shard.values.bytes();
  }
  return total;
}

}  // namespace shardwise
