#include "engine/context/engine_context.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "comm/messages.h"
#include "util/lists.h"
#include "util/text.h"

namespace shardwise {
namespace {

/// `members` are ranks of the world, and `parent` is the world or one pipeline stage of it.
std::shared_ptr<Communicator> subgroup(const std::shared_ptr<Communicator>& parent,
                                       std::vector<int> members) {
  if (members.size() == 1) return single_rank();
  if (std::ssize(members) == parent->size()) return parent;
  for (int& member : members) member %= parent->size();
  return parent->split(members);
}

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
                         partition.units);
    plan.mesh.pp_size = partition.pp_size;
    plan.require_fit(partition);
  });
  // The default depends on the model, of which each pipeline stage has another part.
  const std::int64_t largest = std::ranges::max(gather_values(world, plan.bucket_size));
  if (!options.bucket_size && plan.placement.device != Device::kCpu) plan.bucket_size = largest;
  require_agreement(world, plan.signature());
  return plan;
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
      shard_group(subgroup(dp_group, plan.mesh.group(kDpShard))),
      replicate_group(subgroup(dp_group, plan.mesh.group(kDpReplicate))),
      ties(ties_of(partition, *pp_group)),
      coordinator(*world, control_group, std::move(channel), traffic) {}

Communicator& EngineContext::group(Axes axes) const {
  if (axes == kDpShard) return *shard_group;
  if (axes == kDpReplicate) return *replicate_group;
  if (axes == kDp) return *dp_group;
  if (axes == kPp) return *pp_group;
  if (axes == kWorld) return *world;
  throw std::logic_error("there is no process group for these axes");
}

void EngineContext::all_gather(std::span<const TensorView> full) {
  const BucketAllGather all_gather(*backend, buffers, *shard_group);
  TransferWindow window(plan.buckets_in_flight());
  for (const Bucket& bucket : table.buckets()) window.push(all_gather.complete(bucket, full));
  window.drain();
}

void EngineContext::complete(std::size_t tensor, const TensorView& full, Axes axes) const {
  Communicator& ranks = group(axes);
  std::vector<TensorView> runs;
  std::vector<int> roots;
  for (const std::size_t number : table.buckets_of(tensor)) {
    const Bucket& bucket = table.buckets()[number];
    for (int rank = 0; rank < ranks.size(); ++rank) {
      const int share = axes == kDp ? plan.mesh.subshard_of(rank) : rank;
      for (const Segment& s : bucket.segments_in(bucket.share(share, ranks.size()))) {
        if (s.tensor != tensor) continue;
        runs.push_back(elements_of(full, s));
        roots.push_back(rank);
      }
    }
  }
  broadcast_tensors(ranks, runs, roots);
}

void EngineContext::broadcast_coalesced(std::span<const TensorView> tensors, int root) {
  constexpr std::int64_t kSmall = 1 << 16;
  if (dp_group->size() == 1) return;
  std::vector<TensorView> messages;
  std::vector<TensorView> small;
  for (const TensorView& tensor : tensors) {
    (tensor.bytes() <= kSmall ? small : messages).push_back(bytes_of(tensor));
  }
  const TensorView packed = buffers.take(DType::kByte, sum_over(small, &TensorView::size));
  std::int64_t at = 0;
  const std::vector<Copy> packing = mapped(small, [&](const TensorView& tensor) {
    return Copy{packed.slice(std::exchange(at, at + tensor.size), tensor.size), tensor};
  });
  messages.push_back(packed);
  if (dp_group->rank() == root) backend->copy(packing);
  broadcast_tensors(*dp_group, messages, std::vector(messages.size(), root));
  if (dp_group->rank() != root) backend->copy(reversed(packing));
}

void EngineContext::broadcast_as_weights(const FullTensors& full) const {
  broadcast_tensors(*dp_group, mapped(full, &FullTensors::value_type::second));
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

TensorView EngineContext::weight_in(std::size_t bucket, const Segment& segment,
                                    std::optional<Access> access) {
  const TensorView& weight = table[segment.tensor].weight;
  if (!table.unit_of(segment.tensor)) return elements_of(weight, segment);
  if (!access && shards.is_on_disk()) return backend->allocate_state(weight.dtype, segment.size());
  return place_of(shards.open(bucket, access.value_or(Access::kRead)), segment);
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
    const std::string signature = parameter_signature(after == added.end() ? before : *after);
    const std::vector<std::string> all = gather_texts(*tie.holders, signature);
    if (!error.empty() || std::ranges::count(all, signature) == std::ssize(all)) continue;
    error = "the copies of a tied weight must be alike, but are " + join(all, " and ");
  }
  raise_on_all_ranks(*world, error);
}

void EngineContext::broadcast_tied_weights() const {
  for (const Tie& tie : ties) broadcast_tensors(*tie.holders, {&table[tie.tensor].weight, 1});
}

}  // namespace shardwise
