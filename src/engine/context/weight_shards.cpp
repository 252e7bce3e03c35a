#include "engine/context/weight_shards.h"

#include <algorithm>
#include <cstring>
#include <set>
#include <utility>

#include "backend/host_values.h"
#include "comm/messages.h"
#include "comm/transfer_window.h"
#include "engine/control/coordinator.h"
#include "util/lists.h"
#include "util/text.h"

namespace shardwise {
namespace {

FullTensorOf lookup_in(const FullTensors& full) {
  return [&full](std::size_t tensor) {
    return full.contains(tensor) ? full.at(tensor) : TensorView{};
  };
}

}  // namespace

void WeightShards::take_weights(Communicator& ranks) {
  if (units_.empty()) return;
  const auto make_room = [&] {
    store_ = plan_.placement.make_weight_store(backend_);
    shards_.resize(units_.size());
    pieces_.resize(table_.size());
    for (std::size_t unit = 0; unit < units_.size(); ++unit) lay_out(unit);
    store_->reserve(0);
  };
  is_on_disk() ? try_on_all_ranks(ranks, make_room) : make_room();
  for (std::size_t unit = 0; unit < units_.size(); ++unit) {
    FullTensors full;
    for (const std::size_t tensor : units_[unit].tensors) full[tensor] = table_.take_weight(tensor);
    keep(unit, full);
  }
  require_intact();
}

void WeightShards::follow_layout() {
  const auto is_newly_placed = [&](std::size_t tensor) {
    return std::ranges::any_of(table_.buckets_of(tensor), [&](std::size_t bucket) {
      return !bucket_arrays_.contains(bucket);
    });
  };
  for (std::size_t unit = 0; unit < shards_.size(); ++unit) {
    if (std::ranges::none_of(units_[unit].tensors, is_newly_placed)) continue;
    const FullTensors full = allocate_full(unit);
    all_gather_unchecked(unit, full);
    // The table has changed, so the layout must follow even if the values are lost. The next use
    // of the weights reports that.
    const std::string lost = is_on_disk() ? first_error(*groups_.front().shard, failure()) : "";
    if (failure_.empty()) failure_ = lost;
    lay_out(unit);
    if (failure_.empty()) failure_ = error_from([&] { store_->reserve(0); });
    keep(unit, full);
  }
}

std::size_t WeightShards::create_array(const Bucket& layout) {
  return store_->create(layout.dtypes.compute, table_.shard(layout).size);
}

void WeightShards::lay_out(std::size_t unit) {
  std::set<std::size_t> buckets;
  std::vector<TensorExtent> frozen;
  for (const std::size_t tensor : units_[unit].tensors) {
    buckets.insert(table_.buckets_of(tensor).begin(), table_.buckets_of(tensor).end());
    if (table_.is_placed(tensor)) continue;
    frozen.push_back({tensor, table_[tensor].weight.size, table_.dtypes(tensor)});
  }
  last_opened_ = {};
  for (const Shard& shard : std::exchange(shards_[unit], {})) {
    if (shard.is_frozen) store_->destroy(shard.array);
  }
  for (const std::size_t bucket : buckets) {
    const Bucket& layout = table_.buckets()[bucket];
    if (!bucket_arrays_.contains(bucket)) bucket_arrays_[bucket] = create_array(layout);
    shards_[unit].push_back({layout, bucket_arrays_[bucket]});
  }
  std::ranges::sort(frozen, std::greater(), &TensorExtent::tensor);
  for (const Bucket& layout : table_.plan_buckets(frozen)) {
    shards_[unit].push_back({layout, create_array(layout), /*is_frozen=*/true});
  }
  index_pieces(unit);
}

void WeightShards::index_pieces(std::size_t unit) {
  for (const std::size_t tensor : units_[unit].tensors) pieces_[tensor].clear();
  for (const Shard& shard : shards_[unit]) {
    for (const Segment& segment : shard.layout.segments_in(table_.shard(shard.layout))) {
      pieces_[segment.tensor].push_back({shard.array, segment});
    }
  }
}

TensorView WeightShards::open_array(std::size_t array, Access access) {
  last_opened_ = store_->open(array, access);
  return last_opened_;
}

TensorView WeightShards::open(std::size_t bucket, Access access) {
  const auto found = bucket_arrays_.find(bucket);
  return found == bucket_arrays_.end() ? TensorView{} : open_array(found->second, access);
}

void WeightShards::prefetch(std::size_t bucket) {
  if (bucket_arrays_.contains(bucket)) store_->prefetch(bucket_arrays_[bucket]);
}

std::vector<Range> WeightShards::pieces_of(std::size_t tensor) const {
  return mapped(pieces_.at(tensor), [](const Piece& piece) {
    return Range{piece.segment.begin, piece.segment.size()};
  });
}

TensorView WeightShards::open_piece(std::size_t tensor, Range piece, Access access) {
  const std::vector<Piece>& all = pieces_.at(tensor);
  const auto found = std::ranges::find_if(all, [&](const Piece& held) {
    return held.segment.begin == piece.begin && held.segment.size() == piece.size;
  });
  if (found == all.end()) {
    throw Error(concat("the shards of '", table_[tensor].name, "' moved while they were in use"));
  }
  TensorView values = place_of(open_array(found->array, access), found->segment);
  if (found + 1 != all.end()) store_->prefetch((found + 1)->array);
  return values;
}

void WeightShards::fill(const std::vector<bool>& chosen, const Filler& filler) {
  note_edit();
  for (const std::vector<Shard>& unit : shards_) {
    for (const Shard& shard : unit) {
      std::vector<Segment> segments = shard.layout.segments_in(table_.shard(shard.layout));
      const bool has_others =
          std::erase_if(segments, [&](const Segment& s) { return !chosen[s.tensor]; }) > 0;
      if (segments.empty()) continue;
      const TensorView values =
          open_array(shard.array, has_others ? Access::kUpdate : Access::kOverwrite);
      for (const Segment& s : segments) filler(s.tensor, s.begin, place_of(values, s));
    }
  }
  flush();
}

std::vector<Bucket> WeightShards::layouts() const {
  std::vector<Bucket> all;
  for (const std::vector<Shard>& unit : shards_) {
    for (const Shard& shard : unit) all.push_back(shard.layout);
  }
  return all;
}

void WeightShards::read_ahead(std::size_t unit) {
  if (!is_on_disk() || unit_ahead_ == unit) return;
  // What was read in vain would keep its buffers from the units that do come.
  if (unit_ahead_) flush();
  unit_ahead_ = unit;
  for (const Shard& shard : shards_[unit]) store_->prefetch(shard.array);
}

void WeightShards::read_unit(std::size_t unit,
                             const std::function<void(const Bucket&, const TensorView&)>& work) {
  constexpr std::size_t kShardsAhead = 4;
  if (unit_ahead_ == unit) unit_ahead_.reset();
  const std::vector<Shard>& shards = shards_[unit];
  for (std::size_t i = 0; i < shards.size(); ++i) {
    for (std::size_t next = i; next < std::min(i + 1 + kShardsAhead, shards.size()); ++next) {
      store_->prefetch(shards[next].array);
    }
    work(shards[i].layout, store_->open(shards[i].array, Access::kRead));
  }
}

void WeightShards::all_gather(std::size_t unit, const FullTensors& full) {
  all_gather_unchecked(unit, full);
  exchange_failures();
}

void WeightShards::all_gather_unchecked(std::size_t unit, const FullTensors& full) {
  TransferWindow window;
  read_unit(unit, [&](const Bucket& layout, const TensorView& values) {
    const BucketAllGather all_gather = all_gather_of(layout);
    BucketAllGather::Message message = all_gather.pack(layout, values);
    all_gather.start(message);
    window.push(all_gather.receive(std::move(message), lookup_in(full)));
  });
  window.drain();
}

WeightShards::Messages WeightShards::start_all_gather(std::size_t unit) {
  Messages messages;
  read_unit(unit, [&](const Bucket& layout, const TensorView& values) {
    messages.push_back(all_gather_of(layout).pack(layout, values));
  });
  // Behind the messages, this would wait for them, and they would overlap nothing.
  exchange_failures();
  for (auto& message : messages) all_gather_of(message.bucket).start(message);
  return messages;
}

void WeightShards::finish_all_gather(Messages& messages, const FullTensors& full) {
  for (auto& message : messages) {
    const BucketAllGather all_gather = all_gather_of(message.bucket);
    all_gather.receive(std::move(message), lookup_in(full))->wait();
  }
}

void WeightShards::keep(std::size_t unit, const FullTensors& full) {
  note_edit();
  const FullTensorOf full_of = lookup_in(full);
  const auto is_given = [&](const Segment& s) { return full_of(s.tensor).data != nullptr; };
  for (const Shard& shard : shards_[unit]) {
    if (std::ranges::any_of(shard.layout.segments, is_given)) write_changes(shard, full_of);
  }
}

void WeightShards::write_changes(const Shard& shard, const FullTensorOf& full) {
  const TensorView stored = open_array(shard.array, Access::kRead);
  // Most units that were opened have only been read, and writing them would wear the disk.
  const TensorView values = is_on_disk() ? host_copy(backend_, stored) : stored;
  backend_.copy(reversed(unpacking(shard.layout, table_.shard(shard.layout), values, full)));
  if (!is_on_disk() || std::memcmp(values.data, stored.data, stored.bytes()) == 0) return;
  backend_.copy_one(open_array(shard.array, Access::kUpdate), values);
}

FullTensors WeightShards::allocate_full(std::size_t unit) const {
  FullTensors full;
  for (const std::size_t tensor : units_[unit].tensors) {
    full[tensor] = backend_.allocate(table_[tensor].weight.dtype, table_[tensor].weight.size);
  }
  return full;
}

FullTensors WeightShards::copy_of(std::size_t unit) {
  FullTensors full = allocate_full(unit);
  all_gather(unit, full);
  return full;
}

void WeightShards::flush() {
  last_opened_ = {};
  unit_ahead_.reset();
  if (store_) store_->flush();
}

std::string WeightShards::failure() const {
  return store_ && failure_.empty() ? store_->failure() : failure_;
}

void WeightShards::exchange_failures() {
  if (is_on_disk()) coordinator_.fail_anywhere_if_any(failure());
}

void WeightShards::require_intact() {
  flush();
  exchange_failures();
}

void WeightShards::forget_failure() {
  flush();
  if (failure().empty()) return;
  failure_ = error_from([&] {
    store_ = plan_.placement.make_weight_store(backend_);
    std::map<std::size_t, std::size_t> renumbered;
    for (std::size_t unit = 0; unit < units_.size(); ++unit) {
      for (Shard& shard : shards_[unit]) {
        const std::size_t array = create_array(shard.layout);
        renumbered[std::exchange(shard.array, array)] = array;
      }
      index_pieces(unit);
    }
    for (auto& [bucket, array] : bucket_arrays_) array = renumbered.at(array);
    store_->reserve(0);
  });
}

std::int64_t WeightShards::bytes() const {
  const auto bytes = [&](const Shard& shard) {
    return table_.shard(shard.layout).size * item_size(shard.layout.dtypes.compute);
  };
  return sum_over(shards_, [&](const std::vector<Shard>& unit) { return sum_over(unit, bytes); });
}

}  // namespace shardwise
