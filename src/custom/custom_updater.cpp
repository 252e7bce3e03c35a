#include "custom/custom_updater.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "comm/messages.h"
#include "engine/context/bucket_all_gather.h"
#include "util/text.h"

namespace shardwise {
namespace {

/// One side of an all-to-all: pieces, listed by rank, laid end to end in a staging buffer.
struct Parcel {
  std::vector<std::int64_t> counts;
  TensorView message;
  std::vector<Copy> unpacking;

  Parcel(Staging& staging, DType dtype,
         const std::vector<std::vector<TensorView>>& pieces_by_rank) {
    std::int64_t total = 0;
    for (const auto& pieces : pieces_by_rank) {
      std::int64_t& count = counts.emplace_back();
      for (const TensorView& piece : pieces) count += piece.size;
      total += count;
    }
    message = staging.take(dtype, total);
    std::int64_t at = 0;
    for (const auto& pieces : pieces_by_rank) {
      for (const TensorView& piece : pieces) {
        unpacking.push_back({piece, message.slice(at, piece.size)});
        at += piece.size;
      }
    }
  }
};

/// Of `{master, weight}`. An fp32 weight's master is only a working copy.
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

UpdaterFactory HostedUpdater::factory(Optimizer optimizer) {
  return [optimizer = std::move(optimizer)](Workspace& space) {
    return std::make_unique<HostedUpdater>(space, optimizer);
  };
}

HostedUpdater& HostedUpdater::of(EngineCore& engine) {
  auto* hosted = dynamic_cast<HostedUpdater*>(&engine.updater());
  if (hosted == nullptr) throw Error("this engine runs a built-in rule");
  return *hosted;
}

HostedUpdater::HostedUpdater(Workspace& space, Optimizer optimizer)
    : space_(space), optimizer_(std::move(optimizer)), state_(space, optimizer_.replicated) {
  if (optimizer_.replicated && space.is_pipelined()) {
    throw InvalidInput(concat(optimizer_.name,
                              " needs to see all tensors, but with model_group no ",
                              "rank has them all. Pass needs='tensor' if it may treat each part ",
                              "of the model by itself"));
  }
}

std::vector<std::string> HostedUpdater::check(std::span<const Hyperparameters> groups) const {
  std::vector<std::string> terms = {
      "the optimizer " + optimizer_.name,
      concat("needs=", optimizer_.replicated ? "all" : "tensor"),
  };
  for (std::size_t group = 0; group < groups.size(); ++group) {
    for (const auto& [name, value] : groups[group]) {
      if (name == "lr" && !(std::isfinite(value) && value >= 0)) {
        throw InvalidInput(concat(optimizer_.name, ", parameter group ", group,
                                  ": lr must be a finite number of at least 0, but is ", value));
      }
      terms.push_back(concat(name, "=", exact_text(value), " in group ", group));
    }
  }
  return terms;
}

void HostedUpdater::update(const CheckedGradient& gradient, StepReport& /*report*/) {
  // New memory every time: an optimizer may keep a gradient, as it could in plain PyTorch.
  std::vector<bool> mine = gradient.present;
  for (std::size_t tensor = 0; tensor < mine.size(); ++tensor) {
    mine[tensor] = mine[tensor] && state_.owns(tensor);
  }
  gradients_ = space_.allocate_wholes(mine);
  if (state_.is_replicated() || space_.plan.mesh.group_size == 1) {
    return gradient.sums.gather(gradients_, gradient.scale);
  }
  TransferWindow window;
  for (std::size_t bucket = 0; bucket < space_.table.buckets().size(); ++bucket) {
    exchange(bucket, gradient.sums.slice(bucket), gradients_, gradient.present, Towards::kOwners,
             window);
  }
  window.drain();
  space_.backend->scale(gradients_, gradient.scale);
}

void HostedUpdater::exchange(std::size_t bucket, const TensorView& slice,
                             const std::vector<TensorView>& wholes, const std::vector<bool>& chosen,
                             Towards direction, TransferWindow& window) {
  Communicator& ranks = *space_.shard_group;
  const Bucket& layout = space_.table.buckets()[bucket];
  std::vector<std::vector<TensorView>> by_owner(ranks.size());
  std::vector<std::vector<TensorView>> by_holder(ranks.size());
  for (int holder = 0; holder < ranks.size(); ++holder) {
    for (const Segment& s : layout.segments_in(layout.share(holder, ranks.size()))) {
      if (!chosen[s.tensor]) continue;
      const int owner = state_.owners()[s.tensor];
      if (holder == ranks.rank()) by_owner[owner].push_back(place_of(slice, s));
      if (owner == ranks.rank()) by_holder[holder].push_back(elements_of(wholes[s.tensor], s));
    }
  }

  const bool to_owners = direction == Towards::kOwners;
  if (ranks.size() == 1) {
    std::vector<Copy> copies;
    for (std::size_t i = 0; i < by_owner[0].size(); ++i) {
      copies.push_back({by_holder[0][i], by_owner[0][i]});
    }
    return space_.backend->copy(to_owners ? copies : reversed(copies));
  }
  const Parcel outgoing(space_.staging, slice.dtype, to_owners ? by_owner : by_holder);
  Parcel incoming(space_.staging, slice.dtype, to_owners ? by_holder : by_owner);
  space_.backend->copy(reversed(outgoing.unpacking));
  window.push(
      ranks.all_to_all(outgoing.message, outgoing.counts, incoming.message, incoming.counts),
      [this, copies = std::move(incoming.unpacking)] { space_.backend->copy(copies); });
}

std::vector<Copy> HostedUpdater::masters_from_weights() {
  std::vector<Copy> copies;
  for (std::size_t tensor = 0; tensor < state_.masters().size(); ++tensor) {
    const TensorView& master = state_.masters()[tensor];
    if (master.size == 0 || space_.table.unit_of(tensor)) continue;
    copies.push_back({master, space_.table[tensor].weight});
  }
  return copies;
}

void HostedUpdater::follow_shards() {
  state_.grow();
  if (std::exchange(followed_, space_.shards.edition()) == space_.shards.edition()) return;
  for (std::size_t unit = 0; unit < space_.partition.units.size(); ++unit) {
    std::vector<Copy> pairs;
    for (const auto& [tensor, weight] : space_.shards.copy_of(unit)) {
      const TensorView& master = state_.masters()[tensor];
      if (master.size > 0) pairs.push_back({master, weight});
    }
    follow_weights(*space_.backend, pairs);
  }
}

void HostedUpdater::publish_to_shards() {
  TransferWindow window;
  std::vector<TensorView> slices;
  for (std::size_t bucket = 0; bucket < space_.table.buckets().size(); ++bucket) {
    const TensorView slice = space_.shards.slice(bucket);
    if (slice.data == nullptr) continue;
    exchange(bucket, slice, state_.masters(), state_.has_owner(), Towards::kSlices, window);
    slices.push_back(slice);
  }
  window.drain();
  broadcast_tensors(*space_.replicas, slices);
  // Only one owner's result counts, and the others' masters must follow it.
  const Mesh& mesh = space_.plan.mesh;
  if (state_.is_replicated() ? mesh.ranks > 1 : mesh.groups() > 1) space_.shards.note_edit();
}

HostedUpdater::Handover HostedUpdater::hand_over() {
  state_.grow();
  follow_weights(*space_.backend, masters_from_weights());
  Handover handover{state_.masters(), std::exchange(gradients_, {}), state_.has_owner()};
  handover.gradients.resize(handover.masters.size());
  for (std::size_t tensor = 0; tensor < handover.masters.size(); ++tensor) {
    if (state_.owns(tensor)) handover.elsewhere[tensor] = false;
  }
  return handover;
}

void HostedUpdater::rebind_master(std::size_t tensor, TensorView master) {
  TensorView& kept = state_.masters().at(tensor);
  if (master.size != kept.size || master.dtype != kept.dtype || master.device != kept.device) {
    throw Error(concat("the optimizer changed the size, dtype or device of '",
                       space_.table[tensor].name, "'"));
  }
  // A view of the same memory holds on to `kept`, so taking it would grow a chain with every step.
  if (master.data != kept.data) kept = std::move(master);
}

const std::vector<TensorView>& HostedUpdater::masters() {
  state_.grow();
  return state_.masters();
}

void HostedUpdater::follow_gradients(EngineCore& engine, const GradientChanges& changes) {
  std::vector<bool> cleared(space_.table.size());
  std::vector<bool> edited(space_.table.size());
  for (const auto& [tensor, values] : changes) {
    // As with the weights, the result of one owner counts.
    if (state_.has_owner().at(tensor) && state_.owners()[tensor] == space_.plan.mesh.rank) {
      (values ? edited : cleared)[tensor] = true;
    }
  }
  cleared = any_of_ranks(*space_.world, cleared);
  edited = any_of_ranks(*space_.world, edited);
  if (std::ranges::count(edited, true) > 0) {
    engine.edit_gradient(
        edited, [&](const CheckedGradient& sums) { overwrite_sums(sums, changes, edited); });
  }
  for (std::size_t tensor = 0; tensor < cleared.size(); ++tensor) {
    if (cleared[tensor]) engine.discard_gradient(tensor);
  }
  // This saves a pass that would zero the sums.
  const auto none = [](const std::vector<bool>& flags) {
    return std::ranges::count(flags, true) == 0;
  };
  if (none(engine.present()) && none(engine.consumed())) engine.discard_gradients(false);
}

// One tensor is whole at a time, which is slow but rare.
void HostedUpdater::overwrite_sums(const CheckedGradient& gradient, const GradientChanges& changes,
                                   const std::vector<bool>& edited) {
  Backend& backend = *space_.backend;
  for (std::size_t tensor = 0; tensor < edited.size(); ++tensor) {
    if (!edited[tensor]) continue;
    const TensorView whole =
        backend.allocate_state(DType::kFloat32, space_.table[tensor].weight.size);
    const int owner = state_.owners()[tensor];
    if (owner == space_.plan.mesh.rank) {
      backend.copy(std::array{Copy{whole, changes.at(tensor).value_or(TensorView{})}});
    }
    broadcast_tensors(*space_.world, {&whole, 1}, {&owner, 1});
    backend.scale({&whole, 1}, 1 / gradient.scale);
    for (const std::size_t bucket : space_.table.buckets_of(tensor)) {
      for (const Segment& s : space_.table.slice_segments(bucket)) {
        if (s.tensor != tensor) continue;
        backend.copy(std::array{Copy{gradient.sums.sum_of(bucket, s), elements_of(whole, s)}});
      }
    }
  }
}

void HostedUpdater::publish(EngineCore& engine, const std::string& failure,
                            const GradientChanges& changes) {
  engine.guarded([&] {
    const RollCall roll = engine.meet(
        {.call = Call::kPublish, .fatal = !failure.empty(), .changed_gradients = !changes.empty()},
        failure);
    HostedUpdater& self = of(engine);
    Workspace& space = self.space_;
    space.backend->copy(reversed(self.masters_from_weights()));
    // Replicas get the first group's result too. They would drift apart if the optimizer drew
    // random numbers, or rounded differently on another host.
    broadcast_tensors(*space.world, space.table.weights(self.state_.has_owner()),
                      self.state_.owners());
    self.publish_to_shards();
    space.equalise_tied_weights();
    if (roll.any(&Header::changed_gradients)) self.follow_gradients(engine, changes);
  });
}

void HostedUpdater::gather_masters(const std::vector<TensorView>& wholes) {
  state_.grow();
  std::vector<Copy> copies;
  for (std::size_t tensor = 0; tensor < wholes.size(); ++tensor) {
    if (state_.masters()[tensor].size > 0 && wholes[tensor].data != nullptr)
      copies.push_back({wholes[tensor], state_.masters()[tensor]});
  }
  space_.backend->copy(copies);
  broadcast_tensors(*space_.world, wholes, state_.owners());
}

}  // namespace shardwise
