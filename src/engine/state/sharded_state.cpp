#include "engine/state/sharded_state.h"

#include <algorithm>

#include "util/digest.h"
#include "util/errors.h"
#include "util/lists.h"

namespace shardwise {

ShardedState::ShardedState(EngineContext& context, std::vector<StateSpec> specs)
    : context_(context),
      specs_(std::move(specs)),
      store_(context.plan.placement.make_store(*context.backend)) {}

void ShardedState::require_all(std::size_t tensor, StateMask arrays) {
  tensors_.resize(context_.table.size());
  std::optional<StateMask>& known = tensors_[tensor];
  if (known && (*known | arrays) == *known) return;
  known = known.value_or(0) | arrays;

  const TensorTable& table = context_.table;
  buckets_.resize(table.buckets().size());
  for (const std::size_t bucket : table.buckets_of(tensor)) {
    const auto create = [&](std::optional<std::size_t>& number, std::string_view name,
                            Encoding encoding) {
      if (number) return;
      const std::int64_t size = range_of(bucket, name).size;
      const std::int64_t bytes = encoded_bytes(encoding, size);
      number = encoding == Encoding::kFloat32 ? store_->create(DType::kFloat32, size)
                                              : store_->create(DType::kByte, bytes);
      bytes_ += bytes;
    };
    if (has_master(tensor)) create(buckets_[bucket].master, kMasterName, master_encoding(bucket));
    for (std::size_t i = 0; i < specs_.size(); ++i) {
      if (arrays[i]) create(buckets_[bucket].state[i], specs_[i].name, specs_[i].encoding);
    }
  }
}

Encoding ShardedState::master_encoding(std::size_t bucket) const {
  return context_.plan.bits.master_of(context_.table.buckets()[bucket].dtypes.compute);
}

bool ShardedState::has_master(std::size_t tensor) const {
  const DTypes dtypes = context_.table.dtypes(tensor);
  return dtypes.has_master() && context_.plan.bits.master_of(dtypes.compute) != Encoding::kMaster16;
}

Range ShardedState::range_of(std::size_t bucket, std::string_view array) const {
  return held_range(context_.table, bucket, cut_of(array));
}

bool ShardedState::is_first_copy(std::size_t tensor, std::string_view array) const {
  return context_.table.mesh_of_tensor(tensor).replicate_rank() == 0 || is_divided(array) ||
         is_per_replica(array);
}

bool ShardedState::is_replicated() const {
  const Plan& plan = context_.plan;
  if (context_.table.has_splits()) return false;
  return plan.compressed ? plan.mesh.dp_size() == 1 : plan.mesh.shard_size == 1;
}

void ShardedState::require(std::size_t tensor, std::string_view array) {
  const auto index = std::ranges::find(specs_, array, &StateSpec::name) - specs_.begin();
  require_all(tensor, array == kMasterName ? StateMask() : StateMask().set(index));
}

std::vector<std::string_view> ShardedState::array_names() const {
  std::vector<std::string_view> names = {kMasterName};
  for (const StateSpec& spec : specs_) names.push_back(spec.name);
  return names;
}

std::vector<std::string_view> ShardedState::arrays_of(std::size_t tensor) const {
  std::vector<std::string_view> names;
  if (tensor >= tensors_.size() || !tensors_[tensor]) return names;
  if (has_master(tensor)) names.push_back(kMasterName);
  for (std::size_t i = 0; i < specs_.size(); ++i) {
    if ((*tensors_[tensor])[i]) names.emplace_back(specs_[i].name);
  }
  return names;
}

void ShardedState::reserve() {
  const StateMask later = needed_later();
  std::int64_t bytes = 0;
  for (std::size_t bucket = 0; bucket < buckets_.size(); ++bucket) {
    for (std::size_t i = 0; i < specs_.size(); ++i) {
      if (!later[i] || buckets_[bucket].state[i]) continue;
      bytes += encoded_bytes(specs_[i].encoding, range_of(bucket, specs_[i].name).size);
    }
  }
  store_->reserve(bytes);
}

void ShardedState::discard() {
  store_ = make_memory_store(*context_.backend);
  tensors_.clear();
  buckets_.clear();
  bytes_ = 0;
}

ShardedState::Arrays ShardedState::open(std::size_t bucket, const StateUse& use, Access writing) {
  Arrays arrays;
  if (use.touches_weight) arrays.weights = use.writes_weight ? Access::kUpdate : Access::kRead;
  if (bucket >= buckets_.size()) return arrays;
  const auto opened = [&](std::size_t number, bool written) {
    return store_->open(number, written ? writing : Access::kRead);
  };
  const BucketEntry& numbers = buckets_[bucket];
  if (numbers.master && use.touches_weight) {
    arrays.master = opened(*numbers.master, use.writes_weight);
  }
  for (std::size_t i = 0; i < kMaxState; ++i) {
    if (numbers.state[i] && use.touched[i]) {
      arrays.state[i] = opened(*numbers.state[i], use.written[i]);
    }
  }
  return arrays;
}

void ShardedState::prefetch(std::size_t bucket, const StateUse& use) {
  if (bucket >= buckets_.size()) return;
  const BucketEntry& numbers = buckets_[bucket];
  if (numbers.master && use.touches_weight) store_->prefetch(*numbers.master);
  for (std::size_t i = 0; i < kMaxState; ++i) {
    if (numbers.state[i] && use.touched[i]) store_->prefetch(*numbers.state[i]);
  }
}

bool ShardedState::updates(std::size_t bucket) const {
  const std::span<const Segment> segments = context_.table.shard_segments(bucket);
  return !segments.empty() && segments[0].tensor < tensors_.size() && tensors_[segments[0].tensor];
}

void ShardedState::for_each_bucket(const StateUse& use,
                                   const std::function<void(std::size_t)>& work, Access writing,
                                   Order order, bool runs_rule) {
  const auto fetch = [&](std::size_t bucket) {
    const bool needs_weights = runs_rule || master_encoding(bucket) == Encoding::kMaster24;
    if (use.touches_weight && needs_weights && updates(bucket)) context_.shards.prefetch(bucket);
    prefetch(bucket, use);
  };
  constexpr std::size_t kBucketsAhead = 2;
  const std::size_t count = context_.table.buckets().size();
  const auto bucket = [&](std::size_t i) { return order == Order::kBackward ? i : count - 1 - i; };
  for (std::size_t i = 0; i < count; ++i) {
    const std::size_t end = writing == Access::kOverwrite ? i : i + 1 + kBucketsAhead;
    for (std::size_t next = i; next < std::min(end, count); ++next) fetch(bucket(next));
    work(bucket(i));
  }
  store_->flush();
  context_.shards.flush();
}

std::string ShardedState::failure() const {
  const std::string cause = store_->failure();
  return cause.empty() ? context_.shards.failure() : cause;
}

std::vector<UpdateSpan> ShardedState::spans(std::size_t bucket, const Arrays& arrays,
                                            const Reducer* gradients,
                                            const std::vector<bool>& chosen) {
  // A failed read shows only once it has been waited for.
  if (arrays.weights && updates(bucket)) context_.shards.open(bucket, Access::kRead);
  if (!failure().empty()) return {};  // Lost state must not reach the weights.
  std::array<float*, kMaxState> starts{};
  const std::int64_t size = context_.table.shard(bucket).size;
  CompactArrays compact;
  for (std::size_t i = 0; i < specs_.size(); ++i) {
    void* start = arrays.state[i].data;
    if (start == nullptr || is_divided(specs_[i].name)) continue;
    if (specs_[i].encoding == Encoding::kFloat32) {
      starts[i] = static_cast<float*>(start);
    } else {
      compact.state.at(i) = Codes::in(start, specs_[i].encoding, size);
    }
  }
  if (const Encoding encoding = master_encoding(bucket); encoding != Encoding::kFloat32) {
    compact.master = Codes::in(arrays.master.data, encoding, size);
  }
  std::vector<UpdateSpan> spans;
  for (const Segment& segment : context_.table.shard_segments(bucket)) {
    if (!chosen[segment.tensor]) continue;
    const auto at = [&](void* start) {
      return start == nullptr ? nullptr : static_cast<float*>(start) + segment.offset;
    };
    UpdateSpan& span = spans.emplace_back(UpdateSpan{
        .tensor = segment.tensor,
        .begin = segment.begin,
        .weight = arrays.weights ? context_.weight_in(bucket, segment, *arrays.weights)
                                 : TensorView{nullptr, segment.size()},
        .gradient = gradients == nullptr ? TensorView{} : gradients->sum_of(bucket, segment),
        .master = compact.master ? nullptr : at(arrays.master.data),
        .compact = compact.after(segment.offset),
    });
    if (compact.any()) {
      const auto step = static_cast<std::uint64_t>(counts(segment.tensor).steps);
      const SplitTensor* split = context_.table.split_of(span.tensor);
      // Each slice counts its elements from 0, and must not repeat another's noise.
      const std::uint64_t slice = split != nullptr ? split->own_number : 0;
      span.compact.key = static_cast<std::uint32_t>(
          digest(context_.table[span.tensor].name, step ^ (slice << 48U)));
    }
    std::ranges::transform(starts, span.state.begin(), at);
  }
  return spans;
}

Cut ShardedState::cut_of(std::string_view array) const {
  return is_divided(array) ? Cut::kSubshards : Cut::kShards;
}

std::vector<StatePiece> ShardedState::pieces_in(std::size_t bucket, const Arrays& arrays) const {
  const std::vector<std::string_view> names = array_names();
  std::vector<StatePiece> pieces;
  for (std::size_t i = 0; i < names.size(); ++i) {
    const TensorView& flat = i == 0 ? arrays.master : arrays.state[i - 1];
    for (const Segment& s :
         context_.table.buckets()[bucket].segments_in(range_of(bucket, names[i]))) {
      if (!contains(arrays_of(s.tensor), names[i])) continue;
      pieces.push_back(StatePiece::in(flat, names[i], s));
    }
  }
  return pieces;
}

void ShardedState::decoded(std::size_t bucket, const StateUse& use, Access access,
                           const std::function<void(const Arrays&)>& work) {
  Arrays arrays = open(bucket, use, access);
  std::vector<DecodedArray> compact;
  const bool reads = access != Access::kOverwrite;
  const auto decode = [&](TensorView& array, Encoding encoding) {
    if (array.data == nullptr || encoding == Encoding::kFloat32) return;
    const std::int64_t size = context_.table.shard(bucket).size;
    array = compact.emplace_back(*context_.backend, encoding, array, size, reads).values();
  };
  decode(arrays.master, master_encoding(bucket));
  if (reads && !compact.empty()) {
    for (const Segment& segment : context_.table.shard_segments(bucket)) {
      compact.front().add_weights(segment.offset,
                                  context_.weight_in(bucket, segment, Access::kRead));
    }
  }
  for (std::size_t i = 0; i < specs_.size(); ++i) decode(arrays.state[i], specs_[i].encoding);
  work(arrays);
  if (access == Access::kRead) return;
  for (DecodedArray& array : compact) array.store();
}

void ShardedState::visit(Access access, const StateVisitor& visitor) {
  if (access == Access::kOverwrite) store_->forget_failure();
  const auto show = [&](std::size_t bucket) {
    decoded(bucket, StateUse::everything(), access, [&](const Arrays& arrays) {
      throw_if_any(failure());
      visitor(pieces_in(bucket, arrays));
    });
  };
  for_each_bucket(StateUse::everything(), show, access, Order::kBackward, /*runs_rule=*/false);
  throw_if_any(failure());
}

void ShardedState::gather(std::size_t tensor, std::string_view array, const TensorView& full) {
  StateUse use{.touches_weight = array == kMasterName};
  for (std::size_t i = 0; i < specs_.size(); ++i) use.touched[i] = specs_[i].name == array;
  for (const std::size_t bucket : context_.table.buckets_of(tensor)) {
    decoded(bucket, use, Access::kRead, [&](const Arrays& arrays) {
      for (const StatePiece& piece : pieces_in(bucket, arrays)) {
        if (piece.tensor != tensor || piece.array != array) continue;
        context_.backend->copy_one(full.slice(piece.begin, piece.values.size), piece.values);
      }
    });
  }
  store_->flush();
  context_.complete(tensor, full, is_divided(array) ? kDp : kDpShard);
}

std::vector<StatePiece> ShardedState::pieces() const {
  std::vector<StatePiece> all;
  for (std::size_t bucket = 0; bucket < context_.table.buckets().size(); ++bucket) {
    extend(all, pieces_in(bucket, {}));
  }
  return all;
}

void ShardedState::gather_masters(const std::vector<TensorView>& full) {
  const StateUse use{.touches_weight = true};
  const auto copy_out = [&](std::size_t bucket) {
    decoded(bucket, use, Access::kRead, [&](const Arrays& arrays) {
      if (arrays.master.data == nullptr) return;
      context_.backend->copy(unpacking(context_.table.buckets()[bucket],
                                       context_.table.shard(bucket), arrays.master,
                                       [&](std::size_t t) { return full[t]; }));
    });
  };
  for_each_bucket(use, copy_out, Access::kUpdate, Order::kBackward, /*runs_rule=*/false);
  context_.all_gather(full);
}

}  // namespace shardwise
