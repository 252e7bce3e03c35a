#include "engine/context/engine_context.h"

#include <algorithm>
#include <utility>

#include "comm/messages.h"
#include "util/lists.h"
#include "util/text.h"

namespace shardwise {
namespace {

/// Returns the mesh as far as it is known before there is a plan.
DeviceMesh pipeline_mesh(const Communicator& world, int pp_size) {
  return {.pp_size = pp_size, .replicate_size = world.size() / pp_size, .world_rank = world.rank()};
}

Plan agree_on_plan(const Options& options, bool compressed, std::span<const Parameter> parameters,
                   const Partition& partition, Communicator& world, Communicator& dp_group) {
  Nodes nodes = survey_nodes(dp_group);
  if (partition.pp_size > 1) nodes.cores_for_this_rank = survey_nodes(world).cores_for_this_rank;
  Plan plan;
  try_on_all_ranks(world, [&] {
    plan = Plan::resolve(options, compressed, parameters, world.rank(), dp_group.size(), nodes,
                         partition);
    plan.require_fit(partition);
  });
  // The default depends on the model, of which each pipeline stage has another part.
  const std::int64_t largest = std::ranges::max(gather_values(world, plan.bucket_size));
  if (!options.bucket_size && plan.placement.device != Device::kCpu) plan.bucket_size = largest;
  require_agreement(world, plan.signature());
  return plan;
}

Splits agree_on_splits(const Partition& partition, const DeviceMesh& mesh, Communicator& world,
                       Communicator& dp_group) {
  Splits splits;
  try_on_all_ranks(world, [&] {
    require_agreement(dp_group, mapped(partition.splits, [](const auto& entry) {
                        return concat("'", entry.first, "' ", entry.second.split.text());
                      }));
    const auto own = mapped(partition.splits, [](const auto& entry) { return entry.second.slice; });
    splits = Splits::of(partition, own.empty() ? own : gather_lists(dp_group, own), mesh);
  });
  return splits;
}

std::vector<Tie> ties_of(const Partition& partition, Communicator& pp_group) {
  std::vector<Tie> ties;
  for (std::size_t number = 0; number < partition.tied.size(); ++number) {
    const TiedWeight& tied = partition.tied[number];
    auto holders = pp_group.split(tied.tensor ? tied.pp_stages : std::vector{pp_group.rank()});
    if (tied.tensor) ties.push_back({number, *tied.tensor, std::move(holders)});
  }
  return ties;
}

}  // namespace

EngineContext::EngineContext(const Options& options, bool compressed,
                             std::span<const Parameter> parameters, Partition model_partition,
                             const std::shared_ptr<Communicator>& ranks,
                             std::shared_ptr<ControlChannel> channel)
    : partition(std::move(model_partition)),
      world(metered(ranks, traffic)),
      control_group(subgroup(ranks, pipeline_mesh(*world, partition.pp_size).group(kDp))),
      pp_group(subgroup(world, pipeline_mesh(*world, partition.pp_size).group(kPp))),
      plan(agree_on_plan(options, compressed, parameters, partition, *world, *dp_group)),
      table(plan, partition, agree_on_splits(partition, plan.mesh, *world, *dp_group)),
      holder_groups(mapped(table.splits().holders,
                           [&](const Holders& h) { return HolderGroups::connect(h, dp_group); })),
      ties(ties_of(partition, *pp_group)),
      coordinator(*world, control_group, std::move(channel), traffic) {}

void EngineContext::all_gather(std::span<const TensorView> full) {
  TransferWindow window(plan.buckets_in_flight());
  for (const Bucket& bucket : table.buckets()) {
    window.push(all_gather_of(bucket).complete(bucket, full));
  }
  window.drain();
}

void EngineContext::complete(std::size_t tensor, const TensorView& full, Axes axes) const {
  const HolderGroups& groups = groups_of_tensor(tensor);
  Communicator& ranks = axes == kDp ? *groups.all : *groups.shard;
  std::vector<TensorView> runs;
  std::vector<int> roots;
  for (const std::size_t number : table.buckets_of(tensor)) {
    const Bucket& bucket = table.buckets()[number];
    for (int rank = 0; rank < ranks.size(); ++rank) {
      const int share = axes == kDp ? table.mesh_of(bucket).subshard_of(rank) : rank;
      for (const Segment& s : bucket.segments_in(bucket.share(share, ranks.size()))) {
        if (s.tensor != tensor) continue;
        runs.push_back(elements_of(full, s));
        roots.push_back(rank);
      }
    }
  }
  broadcast_tensors(ranks, runs, roots);
}

TensorView EngineContext::join_slices(std::size_t tensor, const TensorView& slice) const {
  const SplitTensor* split = table.split_of(tensor);
  if (split == nullptr) return slice;
  const auto allocate = [&](std::int64_t size) {
    return slice.device == plan.placement.device ? backend->allocate(slice.dtype, size)
                                                 : backend->allocate_state(slice.dtype, size);
  };
  TensorView whole = allocate(table.whole_size(tensor));
  for (std::size_t number = 0; number < split->slices.size(); ++number) {
    const Slice& theirs = split->slices[number];
    if (theirs.size() == 0) continue;
    const int root = table.splits().holders[split->holders].by_slice[number].front();
    const TensorView values = root == dp_group->rank() ? slice : allocate(theirs.size());
    broadcast_tensors(*dp_group, {&values, 1}, {&root, 1});
    backend->copy(mapped(theirs.runs({0, theirs.size()}), [&](const Slice::Run& run) {
      return Copy{whole.slice(run.in_whole, run.size), values.slice(run.in_slice, run.size)};
    }));
  }
  return whole;
}

std::vector<Copy> EngineContext::copies_from_whole(std::size_t tensor, const TensorView& whole,
                                                   std::int64_t begin, const TensorView& to) const {
  const SplitTensor* split = table.split_of(tensor);
  if (split == nullptr) return {{to, whole.slice(begin, to.size)}};
  return mapped(split->own().runs({begin, to.size}), [&](const Slice::Run& run) {
    return Copy{to.slice(run.in_slice - begin, run.size), whole.slice(run.in_whole, run.size)};
  });
}

void EngineContext::broadcast_among_holders(const FullTensors& full) const {
  std::vector<std::vector<TensorView>> by_holders(holder_groups.size());
  for (const auto& [tensor, values] : full) by_holders[table.holders_of(tensor)].push_back(values);
  for (std::size_t i = 0; i < by_holders.size(); ++i) {
    broadcast_tensors(*holder_groups[i].all, by_holders[i]);
  }
}

void EngineContext::broadcast_coalesced(std::span<const TensorView> tensors, int root) {
  if (dp_group->size() == 1) return;
  TransferWindow window;
  for (const Broadcast& message : plan_broadcasts(tensors, std::vector(tensors.size(), root))) {
    window.push(message.start(*dp_group, *backend, buffers));
  }
  window.drain();
}

void EngineContext::broadcast_as_weights(const FullTensors& full) const {
  broadcast_among_holders(full);
  for (const Tie& tie : ties) {
    if (full.contains(tie.tensor)) broadcast_tensors(*tie.holders, {&full.at(tie.tensor), 1});
  }
}

std::vector<TensorView> EngineContext::allocate_full(const std::vector<bool>& chosen) const {
  std::vector<TensorView> full(chosen.size());
  for (const std::size_t tensor : where(chosen)) {
    full[tensor] = backend->allocate_state(DType::kFloat32, table[tensor].weight.size);
  }
  return full;
}

void EngineContext::place(const std::vector<bool>& wanted) {
  table.place(wanted);
  shards.follow_layout();
}

TensorView EngineContext::weight_in(std::size_t bucket, const Segment& segment, Access access) {
  if (!table.unit_of(segment.tensor)) return elements_of(table[segment.tensor].weight, segment);
  return place_of(shards.open(bucket, access), segment);
}

bool EngineContext::is_tied_duplicate(std::size_t tensor) const {
  const auto tie = std::ranges::find(ties, tensor, &Tie::tensor);
  return tie != ties.end() && tie->holders->rank() > 0;
}

void EngineContext::require_matching_ties(std::span<const Parameter> added) const {
  std::string error;
  for (const Tie& tie : ties) {
    const Parameter& before = tie.tensor < table.size() ? table[tie.tensor] : added[tie.tensor];
    const auto after = std::ranges::find(added, before.name, &Parameter::name);
    std::string signature = table.signature(after == added.end() ? before : *after);
    if (const SplitTensor* split = table.splits().find(before.name)) {
      signature += concat(" with slice ", split->own_number);
    }
    const std::vector<std::string> all = gather_texts(*tie.holders, signature);
    if (!error.empty() || are_equal(all)) continue;
    error = "the copies of a tied weight must be alike, but are " + join(all, " and ");
  }
  raise_on_all_ranks(*world, error);
}

void EngineContext::broadcast_tied_weights() {
  for (const Tie& tie : ties) {
    const std::optional<std::size_t> unit = table.unit_of(tie.tensor);
    const TensorView weight =
        unit ? shards.copy_of(*unit).at(tie.tensor) : table[tie.tensor].weight;
    broadcast_tensors(*tie.holders, {&weight, 1});
    if (unit) shards.keep(*unit, {{tie.tensor, weight}});
  }
}

}  // namespace shardwise
