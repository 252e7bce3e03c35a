#include "engine/context/engine_context.h"

#include <algorithm>

#include "comm/messages.h"
#include "comm/metered.h"
#include "engine/context/bucket_all_gather.h"

namespace shardwise {
namespace {

std::shared_ptr<Communicator> subgroup(const std::shared_ptr<Communicator>& dp_group, int first,
                                      int stride, int count) {
  if (count == 1) return single_rank();
  if (count == dp_group->size()) return dp_group;
  std::vector<int> members(count);
  for (int i = 0; i < count; ++i) members[i] = first + i * stride;
  return dp_group->split(members);
}

std::shared_ptr<Communicator> stage_of(const std::shared_ptr<Communicator>& world, int pp_size) {
  const int size = world->size() / pp_size;
  return subgroup(world, world->rank() / size * size, 1, size);
}

Plan agree_on_plan(const Options& options, bool compressed, std::span<const Parameter> parameters,
                   const Partition& partition, Communicator& world, Communicator& dp_group) {
  Nodes nodes = survey_nodes(dp_group);
  if (partition.pp_size > 1) nodes.cores_for_this_rank = survey_nodes(world).cores_for_this_rank;
  Plan plan;
  raise_on_all_ranks(world, invalid_input_from([&] {
                   plan = Plan::resolve(options, compressed, parameters, dp_group.rank(), dp_group.size(),
                                        nodes);
                   plan.require_fit(partition);
                 }));
  require_agreement(world, plan.signature());
  return plan;
}

std::vector<Tie> ties_of(const Partition& partition, Communicator& pipeline) {
  std::vector<Tie> ties;
  for (std::size_t number = 0; number < partition.tied.size(); ++number) {
    const TiedWeight& tied = partition.tied[number];
    auto holders = pipeline.split(tied.tensor ? tied.pp_stages : std::vector{pipeline.rank()});
    if (tied.tensor) ties.push_back({number, *tied.tensor, std::move(holders)});
  }
  return ties;
}

}  // namespace

EngineContext::EngineContext(const Options& options, bool compressed, std::span<const Parameter> parameters,
                     Partition parts, std::shared_ptr<Communicator> ranks)
    : partition(std::move(parts)),
      world(metered(std::move(ranks), bytes_sent)),
      dp_group(stage_of(world, partition.pp_size)),
      pipeline(subgroup(world, dp_group->rank(), dp_group->size(), partition.pp_size)),
      plan(agree_on_plan(options, compressed, parameters, partition, *world, *dp_group)),
      shard_group(subgroup(dp_group, plan.mesh.dp_rank() - plan.mesh.shard_rank(), 1, plan.mesh.shard_size)),
      replicate_group(subgroup(dp_group, plan.mesh.shard_rank(), plan.mesh.shard_size, plan.mesh.replicate_size)),
      ties(ties_of(partition, *pipeline)),
      backend(plan.placement.make_backend()),
      buffers(*backend),
      table(plan, partition),
      shards(plan, table, *backend, buffers, *shard_group, partition.units) {}

std::vector<TensorView> EngineContext::allocate_full(const std::vector<bool>& chosen) const {
  std::vector<TensorView> full(chosen.size());
  for (std::size_t tensor = 0; tensor < chosen.size(); ++tensor) {
    if (chosen[tensor])
      full[tensor] = backend->allocate_state(DType::kFloat32, table[tensor].weight.size);
  }
  return full;
}

void EngineContext::place(const std::vector<bool>& wanted) {
  table.place(wanted);
  shards.follow_layout();
}

TensorView EngineContext::weight_in(std::size_t bucket, const Segment& segment) const {
  return table.unit_of(segment.tensor) ? place_of(shards.shard(bucket), segment)
                                       : elements_of(table[segment.tensor].weight, segment);
}

bool EngineContext::is_later_copy(std::size_t tensor) const {
  const auto tie = std::ranges::find(ties, tensor, &Tie::tensor);
  return tie != ties.end() && tie->holders->rank() > 0;
}

void EngineContext::equalise_tied_weights() const {
  for (const Tie& tie : ties) broadcast_tensors(*tie.holders, {&table[tie.tensor].weight, 1});
}

}  // namespace shardwise
