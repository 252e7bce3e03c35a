#include "engine/context/engine_context.h"

#include <algorithm>

#include "comm/messages.h"
#include "comm/metered.h"
#include "engine/context/bucket_all_gather.h"

namespace shardwise {
namespace {

std::shared_ptr<Communicator> line_of(const std::shared_ptr<Communicator>& world, int first,
                                      int stride, int count) {
  if (count == 1) return single_rank();
  if (count == world->size()) return world;
  std::vector<int> members(count);
  for (int i = 0; i < count; ++i) members[i] = first + i * stride;
  return world->split(members);
}

std::shared_ptr<Communicator> stage_of(const std::shared_ptr<Communicator>& everyone, int stages) {
  const int size = everyone->size() / stages;
  return line_of(everyone, everyone->rank() / size * size, 1, size);
}

Plan agree_on_plan(const Options& options, bool compressed, std::span<const Parameter> parameters,
                   const Partition& partition, Communicator& everyone, Communicator& world) {
  Hosts hosts = survey_hosts(world);
  if (partition.stages > 1) hosts.cores_for_this_rank = survey_hosts(everyone).cores_for_this_rank;
  Plan plan;
  raise_together(everyone, fault_of([&] {
                   plan = Plan::resolve(options, compressed, parameters, world.rank(), world.size(),
                                        hosts);
                   plan.require_fit(partition);
                 }));
  require_agreement(everyone, plan.terms());
  return plan;
}

std::vector<Tie> ties_of(const Partition& partition, Communicator& pipeline) {
  std::vector<Tie> ties;
  for (std::size_t number = 0; number < partition.tied.size(); ++number) {
    const TiedWeight& tied = partition.tied[number];
    auto holders = pipeline.split(tied.tensor ? tied.stages : std::vector{pipeline.rank()});
    if (tied.tensor) ties.push_back({number, *tied.tensor, std::move(holders)});
  }
  return ties;
}

}  // namespace

Workspace::Workspace(const Options& options, bool compressed, std::span<const Parameter> parameters,
                     Partition parts, std::shared_ptr<Communicator> ranks)
    : partition(std::move(parts)),
      everyone(metered(std::move(ranks), bytes_sent)),
      world(stage_of(everyone, partition.stages)),
      pipeline(line_of(everyone, world->rank(), world->size(), partition.stages)),
      plan(agree_on_plan(options, compressed, parameters, partition, *everyone, *world)),
      shard_group(line_of(world, plan.mesh.rank - plan.mesh.position(), 1, plan.mesh.group_size)),
      replicas(line_of(world, plan.mesh.position(), plan.mesh.group_size, plan.mesh.groups())),
      ties(ties_of(partition, *pipeline)),
      backend(plan.placement.make_backend()),
      staging(*backend),
      table(plan, partition),
      shards(plan, table, *backend, staging, *shard_group, partition.units) {}

std::vector<TensorView> Workspace::allocate_wholes(const std::vector<bool>& chosen) const {
  std::vector<TensorView> wholes(chosen.size());
  for (std::size_t tensor = 0; tensor < chosen.size(); ++tensor) {
    if (chosen[tensor])
      wholes[tensor] = backend->allocate_state(DType::kFloat32, table[tensor].weight.size);
  }
  return wholes;
}

void Workspace::place(const std::vector<bool>& wanted) {
  table.place(wanted);
  shards.follow_layout();
}

TensorView Workspace::weight_in(std::size_t bucket, const Segment& segment) const {
  return table.unit_of(segment.tensor) ? place_of(shards.slice(bucket), segment)
                                       : elements_of(table[segment.tensor].weight, segment);
}

bool Workspace::is_later_copy(std::size_t tensor) const {
  const auto tie = std::ranges::find(ties, tensor, &Tie::tensor);
  return tie != ties.end() && tie->holders->rank() > 0;
}

void Workspace::equalise_tied_weights() const {
  for (const Tie& tie : ties) broadcast_tensors(*tie.holders, {&table[tie.tensor].weight, 1});
}

}  // namespace shardwise
