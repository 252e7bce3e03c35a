#include "engine/plan/tensor_table.h"

#include <algorithm>
#include <set>

#include "shardwise/error.h"
#include "util/lists.h"
#include "util/text.h"

namespace shardwise {
namespace {

void check_one(const Parameter& p, std::size_t groups, const Placement& placement,
               bool is_sharded) {
  const auto refuse = [&](const auto&... why) {
    throw InvalidInput(concat("parameter '", p.name, "' ", why...));
  };
  if (p.name.empty()) throw InvalidInput("every parameter needs a name");
  if (!placement.holds(p.weight)) refuse("is on another device than the first parameter");
  if (p.weight.size > 0 && p.weight.data == nullptr && !is_sharded) refuse("has no memory");
  if (p.group != Parameter::kNoGroup && static_cast<std::size_t>(p.group) >= groups) {
    refuse("is in group ", p.group, ", but there are only ", groups);
  }
  if (p.weight.dtype == DType::kByte) {
    if (p.group != Parameter::kNoGroup) refuse("must be fp32, bf16 or fp16 to be trained");
    return;
  }
  std::int64_t elements = 1;
  bool valid = true;
  for (const std::int64_t extent : p.shape) {
    valid = valid && extent >= 0 && !__builtin_mul_overflow(elements, extent, &elements);
  }
  if (!valid || elements != p.weight.size) {
    refuse("has shape ", shape_text(p.shape), ", but ", counted(p.weight.size, "element"));
  }
}

/// Two updates of one place in memory would depend on who owns which. A frontend with strided
/// tensors passes copies of them, and must look for their overlaps itself.
void check_disjoint(std::vector<const Parameter*> trained) {
  const auto start = [](const Parameter* p) { return static_cast<std::byte*>(p->weight.data); };
  std::ranges::stable_sort(trained, std::less<>(), start);
  for (std::size_t i = 1; i < trained.size(); ++i) {
    if (std::less<>()(start(trained[i]), start(trained[i - 1]) + trained[i - 1]->weight.bytes())) {
      throw InvalidInput(
          concat("parameters '", trained[i - 1]->name, "' and '", trained[i]->name,
                 "' share memory; to tie weights, use one parameter in both places"));
    }
  }
}

}  // namespace

std::string TensorTable::signature(const Parameter& p) const {
  const SplitTensor* split = splits_.find(p.name);
  std::string signature =
      concat("'", p.name, "' ", split != nullptr ? split->split.text() : shape_text(p.shape));
  if (p.weight.dtype != DType::kByte) {
    signature += concat(" in ", dtype_name(p.weight.dtype));
  } else if (split == nullptr) {
    signature += " in " + bytes_text(p.weight.size);
  }
  if (p.group == Parameter::kNoGroup) return signature + " (in no group)";
  return concat(signature, " (", p.trainable ? "" : "frozen, ", "group ", p.group, ")");
}

TensorTable::TensorTable(const Plan& plan, const Partition& partition, Splits splits)
    : plan_(plan), splits_(std::move(splits)), first_groups_(partition.first_groups) {
  for (std::size_t unit = 0; unit < partition.units.size(); ++unit) {
    for (const std::size_t tensor : partition.units[unit].tensors) {
      units_[tensor] = unit;
      bucket_keys_[tensor] = -1 - static_cast<std::int64_t>(unit);
    }
  }
  // A tied weight gets buckets of its own, so every pipeline stage cuts it alike.
  std::int64_t key = 0;
  for (const TiedWeight& tied : partition.tied) {
    if (tied.tensor) bucket_keys_[*tied.tensor] = ++key;
  }
}

const Parameter& TensorTable::at(std::size_t tensor) const {
  if (tensor < size()) return tensors_[tensor];
  throw InvalidInput(concat("there is no tensor ", tensor, "; there are ", size()));
}

const Shape& TensorTable::whole_shape(std::size_t tensor) const {
  const SplitTensor* split = split_of(tensor);
  return split != nullptr ? split->split.shape : tensors_[tensor].shape;
}

std::int64_t TensorTable::whole_size(std::size_t tensor) const {
  return split_of(tensor) != nullptr ? size_of(whole_shape(tensor)) : tensors_[tensor].weight.size;
}

std::size_t TensorTable::holders_of(std::size_t tensor) const {
  const SplitTensor* split = split_of(tensor);
  return split != nullptr ? split->holders : 0;
}

int TensorTable::first_with_same_data(std::size_t tensor) const {
  const Holders& holders = splits_.holders[holders_of(tensor)];
  const int rank = plan_.mesh.dp_rank();
  return *std::ranges::lower_bound(holders.by_slice[holders.slice],
                                   rank - rank % plan_.mesh.tp_size);
}

Bucket TensorTable::for_slice(const Bucket& bucket, int slice) const {
  if (bucket.holders == 0) return bucket;
  return bucket.with_sizes([&](std::size_t t) { return split_of(t)->slices[slice].size(); });
}

std::vector<TensorTable::HeldRun> TensorTable::held_by(const Holders::Member& holder,
                                                       std::size_t bucket, std::size_t tensor,
                                                       Range elements) const {
  const SplitTensor* split = split_of(tensor);
  const Slice* slice = split != nullptr ? &split->slices[holder.slice] : nullptr;
  if (slice != nullptr) elements = slice->within(elements);
  const Bucket layout = for_slice(buckets_[bucket], holder.slice);
  std::vector<HeldRun> held;
  for (const Segment& s :
       layout.segments_in(layout.share(holder.shard_rank, mesh_of(layout).shard_size))) {
    const std::int64_t begin = std::max(s.begin, elements.begin);
    const std::int64_t size = std::min(s.end, elements.begin + elements.size) - begin;
    if (s.tensor != tensor || size <= 0) continue;
    const std::vector<Slice::Run> runs =
        slice != nullptr ? slice->runs({begin, size}) : std::vector{Slice::Run{begin, begin, size}};
    for (const auto [first, in_whole, count] : runs) {
      held.push_back({{tensor, first, first + count, s.offset + first - s.begin}, in_whole});
    }
  }
  return held;
}

std::optional<std::size_t> TensorTable::unit_of(std::size_t tensor) const {
  const auto found = units_.find(tensor);
  return found == units_.end() ? std::nullopt : std::optional(found->second);
}

std::int64_t TensorTable::bytes_in(const Unit& unit) const {
  return sum_over(unit.tensors, [&](std::size_t t) { return tensors_[t].weight.bytes(); });
}

std::size_t TensorTable::optimizer_of(std::size_t tensor) const {
  return std::ranges::upper_bound(first_groups_, tensors_[tensor].group) - first_groups_.begin() -
         1;
}

std::vector<bool> TensorTable::of_optimizer(std::size_t optimizer, std::vector<bool> chosen) const {
  for (std::size_t tensor = 0; tensor < chosen.size(); ++tensor) {
    const bool is_trained = tensors_[tensor].group != Parameter::kNoGroup;
    chosen[tensor] = chosen[tensor] && is_trained && optimizer_of(tensor) == optimizer;
  }
  return chosen;
}

TensorView TensorTable::take_weight(std::size_t tensor) {
  TensorView& weight = tensors_.at(tensor).weight;
  TensorView taken = weight;
  weight.data = nullptr;
  weight.owner = nullptr;
  return taken;
}

void TensorTable::check(std::span<const Parameter> parameters, std::size_t groups) const {
  std::set<std::string_view> names;
  for (const Parameter& p : parameters) {
    const auto known = by_name_.find(p.name);
    const std::size_t index = known == by_name_.end() ? size() + names.size() : known->second;
    check_one(p, groups, plan_.placement, unit_of(index).has_value());
    if (const SplitTensor* split = splits_.find(p.name); split && split->own().shape() != p.shape) {
      throw InvalidInput(concat("'", p.name, "' is ", split->split.text(), ", which gives this ",
                                "rank ", shape_text(split->own().shape()), ", but it has ",
                                shape_text(p.shape)));
    }
    if (!names.insert(p.name).second) {
      throw InvalidInput(concat("two parameters are named '", p.name, "'"));
    }
    if (known == by_name_.end()) continue;
    const Parameter& before = tensors_[known->second];
    if (before.group != Parameter::kNoGroup) {
      throw InvalidInput(concat("parameter '", p.name, "' is already in group ", before.group,
                                "; a parameter can be in one group only"));
    }
  }
  std::vector<const Parameter*> trained;
  for (const auto list : {tensors(), parameters}) {
    for (const Parameter& p : list) {
      const bool has_memory = p.weight.size > 0 && p.weight.data != nullptr;
      if (p.group != Parameter::kNoGroup && has_memory) trained.push_back(&p);
    }
  }
  check_disjoint(std::move(trained));
}

void TensorTable::register_parameters(std::span<const Parameter> parameters,
                                      std::vector<int> state_kinds) {
  state_kinds_ = std::move(state_kinds);
  std::vector<bool> wanted(size() + parameters.size());
  for (const Parameter& p : parameters) {
    const std::size_t index = by_name_.emplace(p.name, size()).first->second;
    if (index == size()) tensors_.emplace_back();
    tensors_[index] = p;
    wanted[index] = p.trainable && p.group != Parameter::kNoGroup;
  }
  placed_.resize(size());
  buckets_of_.resize(size());
  place(wanted);
}

void TensorTable::place(const std::vector<bool>& wanted) {
  std::map<std::int64_t, std::vector<TensorExtent>> backward_orders;
  for (std::size_t tensor = size(); tensor-- > 0;) {
    if (!wanted[tensor] || placed_[tensor]) continue;
    placed_[tensor] = true;
    const std::int64_t key = bucket_keys_.contains(tensor) ? bucket_keys_[tensor] : 0;
    const auto group = static_cast<std::size_t>(tensors_[tensor].group);
    backward_orders[key].push_back({tensor, tensors_[tensor].weight.size, dtypes(tensor),
                                    optimizer_of(tensor),
                                    group < state_kinds_.size() ? state_kinds_[group] : 0});
  }
  for (const auto& [key, tensors] : backward_orders) {
    for (Bucket& planned : plan_buckets(tensors)) {
      const std::size_t index = buckets_.size();
      const Bucket& bucket = buckets_.emplace_back(std::move(planned));
      for (const Segment& segment : bucket.segments) buckets_of_[segment.tensor].push_back(index);
      shard_segments_.push_back(bucket.segments_in(shard(index)));
    }
  }
}

std::vector<Bucket> TensorTable::plan_buckets(std::vector<TensorExtent> tensors) const {
  for (TensorExtent& extent : tensors) {
    const SplitTensor* split = split_of(extent.tensor);
    if (split == nullptr) continue;
    extent.size = split->slices.front().size();
    extent.holders = split->holders;
  }
  return mapped(shardwise::plan_buckets(tensors, plan_.mesh.dp_size(), plan_.bucket_size),
                [&](const Bucket& b) { return for_slice(b, splits_.holders[b.holders].slice); });
}

void TensorTable::rebind(std::size_t tensor, TensorView weight) {
  const Parameter& p = at(tensor);
  if (weight.size != p.weight.size || weight.dtype != p.weight.dtype ||
      !plan_.placement.holds(weight) || (weight.size > 0 && weight.data == nullptr)) {
    throw InvalidInput(concat("'", p.name, "' changed its size, dtype or device after it was ",
                              "sharded; convert and move the model first, then shard it"));
  }
  tensors_[tensor].weight = std::move(weight);
}

std::vector<TensorView> TensorTable::weights(const std::vector<bool>& chosen) const {
  std::vector<TensorView> views(size());
  for (const std::size_t tensor : where(chosen)) views[tensor] = tensors_[tensor].weight;
  return views;
}

}  // namespace shardwise
