#include "custom/custom_updater.h"

#include <cmath>
#include <utility>

#include "comm/messages.h"
#include "engine/context/packed_exchange.h"
#include "util/lists.h"
#include "util/text.h"

namespace shardwise {
namespace {

/// Updates each `{master, weight}` pair's master. That of an fp32 weight is only a working copy.
void follow_weights(Backend& backend, std::span<const Copy> masters) {
  std::vector<Copy> rounded;
  std::vector<Copy> exact;
  for (const Copy& pair : masters) {
    (pair.from.dtype == DType::kFloat32 ? exact : rounded).push_back(pair);
  }
  backend.refresh_masters(rounded);
  backend.copy(exact);
}

}  // namespace

UpdaterFactory CustomUpdater::factory(const Optimizer& optimizer) {
  return {[=](EngineContext& context, std::size_t number) {
    return std::make_unique<CustomUpdater>(context, optimizer, number);
  }};
}

CustomUpdater& CustomUpdater::of(EngineCore& engine, std::size_t number) {
  auto* custom = dynamic_cast<CustomUpdater*>(&engine.updater().member(number));
  if (custom == nullptr) throw Error("this optimizer is a built-in rule");
  return *custom;
}

CustomUpdater::CustomUpdater(EngineContext& context, Optimizer optimizer, std::size_t number)
    : context_(context),
      optimizer_(std::move(optimizer)),
      state_(context, number, optimizer_.replicated) {
  context.plan.bits.require_all_32(optimizer_.name);
  if (optimizer_.replicated && context.is_pipelined()) {
    throw InvalidInput(concat(optimizer_.name,
                              " needs to see all tensors, but with model_group no ",
                              "rank has them all. Pass needs='tensor' if it may treat each part ",
                              "of the model by itself"));
  }
}

std::vector<std::string> CustomUpdater::check(std::span<const Hyperparameters> groups) const {
  std::vector<std::string> signature = {
      "the optimizer " + optimizer_.name,
      concat("needs=", optimizer_.replicated ? "all" : "tensor"),
  };
  for (std::size_t group = 0; group < groups.size(); ++group) {
    const auto lr = groups[group].find("lr");
    if (lr != groups[group].end() && !(std::isfinite(lr->second) && lr->second >= 0)) {
      throw InvalidInput(concat(optimizer_.name, ", parameter group ", group,
                                ": lr must be a finite number of at least 0, but is ", lr->second));
    }
    add_setting_lines(signature, groups[group], group);
  }
  return signature;
}

void CustomUpdater::update(const ReducedGradient& gradient, StepReport& /*report*/) {
  // Each step gets new memory, because an optimizer may keep a gradient, as in plain PyTorch.
  std::vector<bool> mine = gradient.present;
  for (const std::size_t tensor : where(mine)) mine[tensor] = state_.owns(tensor);
  gradients_ = context_.allocate_full(mine);
  if (optimizer_.replicated || context_.plan.mesh.shard_size == 1) {
    return gradient.sums.gather(gradients_, gradient.scale);
  }
  TransferWindow window;
  for (std::size_t bucket = 0; bucket < context_.table.buckets().size(); ++bucket) {
    exchange(bucket, gradient.sums.shard(bucket), gradients_, gradient.present, Towards::kOwners,
             window);
  }
  window.drain();
  context_.backend->scale(gradients_, gradient.scale);
}

void CustomUpdater::exchange(std::size_t bucket, const TensorView& shard,
                             const std::vector<TensorView>& full, const std::vector<bool>& chosen,
                             Towards direction, TransferWindow& window) {
  Communicator& ranks = *context_.shard_group;
  const Bucket& layout = context_.table.buckets()[bucket];
  if (!state_.has_owner()[layout.segments.front().tensor]) return;  // It is another optimizer's.
  std::vector<Pieces> by_owner(ranks.size());
  std::vector<Pieces> by_holder(ranks.size());
  for (int holder = 0; holder < ranks.size(); ++holder) {
    for (const Segment& s : layout.segments_in(layout.share(holder, ranks.size()))) {
      if (!chosen[s.tensor]) continue;
      const int owner = state_.owners()[s.tensor];
      if (holder == ranks.rank()) by_owner[owner].push_back(place_of(shard, s));
      if (owner == ranks.rank()) by_holder[holder].push_back(elements_of(full[s.tensor], s));
    }
  }

  const bool to_owners = direction == Towards::kOwners;
  window.push(start_packed_exchange(ranks, *context_.backend, context_.buffers, shard.dtype,
                                    to_owners ? by_owner : by_holder,
                                    to_owners ? by_holder : by_owner));
}

std::vector<Copy> CustomUpdater::masters_from_weights() {
  std::vector<Copy> copies;
  for (std::size_t tensor = 0; tensor < state_.masters().size(); ++tensor) {
    const TensorView& master = state_.masters()[tensor];
    if (master.size == 0 || context_.table.unit_of(tensor)) continue;
    copies.push_back({master, context_.table[tensor].weight});
  }
  return copies;
}

void CustomUpdater::follow_shards() {
  state_.grow();
  if (context_.partition.units.empty()) return;
  const bool was_edited = followed_ != context_.shards.version();
  followed_ = context_.shards.version();
  if (!any_of_ranks(*context_.dp_group, {state_.take_was_written() || was_edited})[0]) return;
  for (std::size_t unit = 0; unit < context_.partition.units.size(); ++unit) {
    std::vector<Copy> pairs;
    for (const auto& [tensor, weight] : context_.shards.copy_of(unit)) {
      const TensorView& master = state_.masters()[tensor];
      if (master.size > 0) pairs.push_back({master, weight});
    }
    follow_weights(*context_.backend, pairs);
  }
}

void CustomUpdater::scatter_to_shards() {
  TransferWindow window;
  for (std::size_t bucket = 0; bucket < context_.table.buckets().size(); ++bucket) {
    if (!state_.has_owner()[context_.table.buckets()[bucket].segments.front().tensor]) continue;
    const TensorView shard = context_.shards.open(bucket, Access::kOverwrite);
    if (shard.data == nullptr) continue;
    exchange(bucket, shard, state_.masters(), state_.has_owner(), Towards::kShards, window);
    if (context_.replicate_group->size() == 1) continue;
    window.drain();
    broadcast_tensors(*context_.replicate_group, {&shard, 1});
  }
  window.drain();
  context_.shards.require_intact();
  // Only one owner's result counts, and the others' masters must follow it.
  const DeviceMesh& mesh = context_.plan.mesh;
  if ((optimizer_.replicated ? mesh.dp_size() : mesh.replicate_size) > 1)
    context_.shards.note_edit();
}

CustomUpdater::Handover CustomUpdater::hand_over() {
  state_.grow();
  follow_weights(*context_.backend, masters_from_weights());
  Handover handover{state_.masters(), std::exchange(gradients_, {}), state_.has_owner()};
  handover.gradients.resize(handover.masters.size());
  for (const std::size_t t : where(state_.has_owner())) handover.elsewhere[t] = !state_.owns(t);
  return handover;
}

void CustomUpdater::rebind_master(std::size_t tensor, TensorView master) {
  TensorView& kept = state_.masters().at(tensor);
  if (master.size != kept.size || master.dtype != kept.dtype || master.device != kept.device) {
    throw Error(concat("the optimizer changed the size, dtype or device of '",
                       context_.table[tensor].name, "'"));
  }
  // A view of the same memory holds on to `kept`, so taking it would grow a chain with every step.
  if (master.data != kept.data) kept = std::move(master);
}

const std::vector<TensorView>& CustomUpdater::masters() {
  state_.grow();
  return state_.masters();
}

void CustomUpdater::follow_gradients(EngineCore& engine, const GradientChanges& changes) {
  Step& step = engine.current_step();
  std::vector<bool> cleared(context_.table.size());
  std::vector<bool> edited(context_.table.size());
  for (const auto& [tensor, values] : changes) {
    // As with the weights, the result of one owner counts.
    if (state_.has_owner().at(tensor) && state_.owners()[tensor] == context_.plan.mesh.dp_rank()) {
      (values ? edited : cleared)[tensor] = true;
    }
  }
  cleared = any_of_ranks(*context_.dp_group, cleared);
  edited = any_of_ranks(*context_.dp_group, edited);
  if (contains(edited, true)) {
    step.edit(edited, [&](const ReducedGradient& sums) { overwrite_sums(sums, changes, edited); });
  }
  for (const std::size_t tensor : where(cleared)) step.discard(tensor);
  // This saves a pass that would zero the sums.
  if (!contains(step.present(), true) && !contains(engine.grads().consumed(), true)) {
    engine.grads().discard_all(/*keep_zeros=*/false);
  }
}

// One tensor is gathered at a time, which is slow but rare.
void CustomUpdater::overwrite_sums(const ReducedGradient& gradient, const GradientChanges& changes,
                                   const std::vector<bool>& edited) {
  Backend& backend = *context_.backend;
  for (const std::size_t tensor : where(edited)) {
    const TensorView full =
        backend.allocate_state(DType::kFloat32, context_.table[tensor].weight.size);
    const int owner = state_.owners()[tensor];
    if (owner == context_.plan.mesh.dp_rank()) {
      backend.copy_one(full, changes.at(tensor).value_or(TensorView{}));
    }
    broadcast_tensors(*context_.dp_group, {&full, 1}, {&owner, 1});
    backend.scale({&full, 1}, 1 / gradient.scale);
    for (const std::size_t bucket : context_.table.buckets_of(tensor)) {
      for (const Segment& s : context_.table.shard_segments(bucket)) {
        if (s.tensor == tensor)
          backend.copy_one(gradient.sums.sum_of(bucket, s), elements_of(full, s));
      }
    }
  }
}

void CustomUpdater::finish_update(EngineCore& engine, const std::string& failure,
                                  const GradientChanges& changes) {
  engine.errors().guarded([&] {
    const ControlExchange exchange =
        context_.coordinator.rendezvous({.call = Call::kEndOfCustomStep,
                                         .fatal = !failure.empty(),
                                         .changed_gradients = !changes.empty()},
                                        failure);
    context_.backend->copy(reversed(masters_from_weights()));
    // Replicas get the first shard group's result too. They would drift apart if the optimizer drew
    // random numbers, or rounded differently on another node.
    broadcast_tensors(*context_.dp_group, context_.table.weights(state_.has_owner()),
                      state_.owners());
    scatter_to_shards();
    context_.broadcast_tied_weights();
    if (exchange.any(&ControlMessage::changed_gradients)) follow_gradients(engine, changes);
  });
}

void CustomUpdater::gather_masters(const std::vector<TensorView>& full) {
  state_.grow();
  std::vector<Copy> copies;
  for (std::size_t tensor = 0; tensor < full.size(); ++tensor) {
    const TensorView& master = state_.masters()[tensor];
    if (master.size > 0 && full[tensor].data != nullptr) copies.push_back({full[tensor], master});
  }
  context_.backend->copy(copies);
  broadcast_tensors(*context_.dp_group, full, state_.owners());
}

}  // namespace shardwise
