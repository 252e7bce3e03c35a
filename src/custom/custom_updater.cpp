#include "custom/custom_updater.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "comm/messages.h"
#include "comm/wait.h"
#include "custom/owner_transfers.h"
#include "custom/split_transfers.h"
#include "engine/context/packed_exchange.h"
#include "util/lists.h"
#include "util/text.h"

namespace shardwise {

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
      state_(context, number, optimizer_.replicated, optimizer_.least_resident) {
  context.plan.bits.require_all_32(optimizer_.name);
  if (optimizer_.replicated && context.is_pipelined()) {
    throw InvalidInput(concat(optimizer_.name,
                              " needs to see all tensors, but with model_group no ",
                              "rank has them all. Pass needs='tensor' if it may treat each part ",
                              "of the model by itself"));
  }
}

// After a failed step, the transport may still be writing to gradients that nobody asked for.
CustomUpdater::~CustomUpdater() {
  error_from<std::exception>([&] { wait_for_gradients(); });
}

std::string CustomUpdater::describe() const {
  const std::string owners = state_.describe_owners();
  return optimizer_.description + (owners.empty() ? "" : "\n" + owners);
}

void CustomUpdater::prepare(std::span<const Hyperparameters> /*groups*/) {
  if (std::exchange(has_started_, true)) return state_.grow();
  state_.start(optimizer_.costs);
}

std::vector<std::string> CustomUpdater::check(std::span<const Hyperparameters> groups) const {
  std::vector<std::string> signature = {
      "the optimizer " + optimizer_.name,
      concat("needs=", optimizer_.replicated ? "all" : "tensor"),
      state_.owners_signature(),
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
  wait_for_gradients();
  // Each step gets new memory, because an optimizer may keep a gradient, as in plain PyTorch.
  const TensorTable& table = context_.table;
  gradients_.assign(table.size(), {});
  std::vector<TensorView> of_unsplit(table.size());
  std::vector<TensorView> of_split;
  std::vector<bool> present = gradient.present;
  for (const std::size_t t : where(present)) {
    present[t] = state_.has_owner()[t];
    if (!state_.owns(t)) continue;
    gradients_[t] = context_.backend->allocate_state(DType::kFloat32, table.whole_size(t));
    (table.split_of(t) != nullptr ? of_split.emplace_back() : of_unsplit[t]) = gradients_[t];
  }
  const auto sums = [&](std::size_t bucket, const Segment& s) {
    return gradient.sums.sum_of(bucket, s);
  };
  join_on_owners(context_, state_, present, sums, gradients_, DType::kFloat32);
  if (!of_split.empty()) context_.backend->scale(of_split, gradient.scale);
  if (optimizer_.replicated || context_.plan.mesh.shard_size == 1) {
    gradient.sums.gather(of_unsplit, gradient.scale);
  } else {
    send_to_owners(gradient);
  }
  // On a GPU this has run on a stream of its own, for which the optimizer's must wait.
  if (context_.plan.overlap_step) context_.pending_weights.add(0, context_.backend->mark());
}

void CustomUpdater::send_to_owners(const ReducedGradient& gradient) {
  Backend& backend = *context_.backend;
  const bool is_on_host = context_.plan.placement.device == Device::kCpu || backend.offloads();
  TransferWindow window;
  // Optimizers go through the model from its start, which is in the last bucket.
  for (std::size_t bucket = context_.table.buckets().size(); bucket-- > 0;) {
    if (!has_bucket(bucket)) continue;
    const auto [send, receive] =
        routes(bucket, gradient.sums.shard(bucket), gradients_, gradient.present);
    Pieces received;
    for (const Pieces& pieces : receive) extend(received, pieces);
    Pending arrival = followed_by(
        is_on_host ? start_host_exchange(context_, send, receive)
                   : start_packed_exchange(*context_.shard_group, backend, context_.buffers,
                                           DType::kFloat32, send, receive),
        [&backend, received, scale = gradient.scale] { backend.scale(received, scale); });
    if (is_on_host && optimizer_.waits_at_first_use) {
      arrivals_[bucket] = std::move(arrival);
    } else {
      window.push(std::move(arrival));
    }
  }
  window.drain();
}

void CustomUpdater::wait_for_gradient(std::size_t tensor) {
  const CurrentCall call(name_of(Call::kStep));
  for (const std::size_t bucket : context_.table.buckets_of(tensor)) {
    if (const auto found = arrivals_.extract(bucket)) found.mapped()->wait();
  }
}

void CustomUpdater::wait_for_gradients() {
  const CurrentCall call(name_of(Call::kStep));
  while (!arrivals_.empty()) arrivals_.extract(std::prev(arrivals_.end())).mapped()->wait();
}

bool CustomUpdater::has_bucket(std::size_t bucket) const {
  const Bucket& layout = context_.table.buckets()[bucket];
  return layout.holders == 0 && state_.has_owner()[layout.segments.front().tensor];
}

std::vector<bool> CustomUpdater::unsplit(std::vector<bool> tensors) const {
  for (const std::size_t t : where(tensors)) tensors[t] = context_.table.split_of(t) == nullptr;
  return tensors;
}

CustomUpdater::Routes CustomUpdater::routes(std::size_t bucket, const TensorView& shard,
                                            const std::vector<TensorView>& full,
                                            const std::vector<bool>& chosen) const {
  const Communicator& ranks = *context_.shard_group;
  const Bucket& layout = context_.table.buckets()[bucket];
  Routes all{std::vector<Pieces>(ranks.size()), std::vector<Pieces>(ranks.size())};
  for (int holder = 0; holder < ranks.size(); ++holder) {
    for (const Segment& s : layout.segments_in(layout.share(holder, ranks.size()))) {
      if (!chosen[s.tensor]) continue;
      const int owner = state_.owners()[s.tensor];
      if (holder == ranks.rank()) all.by_owner[owner].push_back(place_of(shard, s));
      if (owner == ranks.rank()) all.by_holder[holder].push_back(elements_of(full[s.tensor], s));
    }
  }
  return all;
}

std::vector<std::size_t> CustomUpdater::with_full_weights() {
  std::vector<std::size_t> tensors =
      where(state_.masters(), [](const auto& m) { return m.size > 0; });
  std::erase_if(tensors, [&](std::size_t t) {
    return context_.table.unit_of(t) || context_.table.split_of(t) != nullptr;
  });
  return tensors;
}

void CustomUpdater::with_masters(const FullTensors& weights,
                                 const std::function<void(std::vector<Copy>)>& work) {
  std::vector<Copy> pairs;
  std::vector<std::size_t> tensors = mapped(weights, &FullTensors::value_type::first);
  std::erase_if(tensors, [&](std::size_t tensor) { return state_.masters()[tensor].size == 0; });
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const std::size_t next = tensors[std::min(i + 1, tensors.size() - 1)];
    pairs.push_back({state_.open(tensors[i], next), weights.at(tensors[i])});
    if (state_.store()) work(std::exchange(pairs, {}));
  }
  work(std::move(pairs));
}

void CustomUpdater::follow_weights(const FullTensors& weights) {
  with_masters(weights, [&](const std::vector<Copy>& pairs) {
    std::vector<Copy> rounded;
    std::vector<Copy> exact;
    for (const Copy& pair : pairs) {
      (pair.from.dtype == DType::kFloat32 ? exact : rounded).push_back(pair);
    }
    context_.backend->refresh_masters(rounded);
    context_.backend->copy(exact);
  });
}

void CustomUpdater::follow_slices() {
  const TensorTable& table = context_.table;
  if (!table.has_splits()) return;
  std::vector<TensorView> whole(table.size());
  FullTensors owned;
  for (const std::size_t t : where(state_.has_owner())) {
    if (!state_.owns(t) || table.split_of(t) == nullptr) continue;
    owned[t] = whole[t] = context_.backend->allocate(table[t].weight.dtype, table.whole_size(t));
  }
  const auto weights = [&](std::size_t bucket, const Segment& segment) {
    return context_.weight_in(bucket, segment, Access::kRead);
  };
  join_on_owners(context_, state_, state_.has_owner(), weights, whole, std::nullopt);
  follow_weights(owned);
}

void CustomUpdater::follow_shards() {
  state_.grow();
  if (context_.partition.units.empty()) return follow_slices();
  const bool was_edited = followed_ != context_.shards.version();
  followed_ = context_.shards.version();
  if (!any_of_ranks(*context_.dp_group, {state_.take_was_written() || was_edited})[0]) return;
  for (std::size_t unit = 0; unit < context_.partition.units.size(); ++unit) {
    FullTensors weights = context_.shards.copy_of(unit);
    std::erase_if(weights,
                  [&](const auto& w) { return context_.table.split_of(w.first) != nullptr; });
    follow_weights(weights);
  }
  follow_slices();
}

Pending CustomUpdater::start_scatter(std::size_t bucket, const TensorView& shard) {
  const auto [receive, send] = routes(bucket, shard, state_.masters(), state_.has_owner());
  if (const std::shared_ptr<MappedStore>& store = state_.store()) {
    std::vector<const void*> addresses;
    for (const Pieces& pieces : send) {
      for (const TensorView& piece : pieces) addresses.push_back(piece.data);
    }
    store->use_in_pass(addresses, {});
  }
  return start_packed_exchange(*context_.shard_group, *context_.backend, context_.buffers,
                               shard.dtype, send, receive);
}

void CustomUpdater::scatter_to_shards() {
  TransferWindow window;
  for (std::size_t bucket = 0; bucket < context_.table.buckets().size(); ++bucket) {
    if (!has_bucket(bucket)) continue;
    const TensorView shard = context_.shards.open(bucket, Access::kOverwrite);
    if (shard.data == nullptr) continue;
    window.push(start_scatter(bucket, shard));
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
  FullTensors edited;
  for (const std::size_t tensor : with_full_weights()) {
    if (!state_.take_is_unedited(tensor)) edited[tensor] = context_.table[tensor].weight;
  }
  follow_weights(edited);
  Handover handover{state_.masters(), std::exchange(gradients_, {}), state_.has_owner()};
  handover.gradients.resize(handover.masters.size());
  for (const std::size_t t : where(state_.has_owner())) handover.elsewhere[t] = !state_.owns(t);
  for (const std::size_t tensor : where(handover.gradients, std::mem_fn(&TensorView::size))) {
    const auto is_in_flight = [&](std::size_t bucket) { return arrivals_.contains(bucket); };
    if (std::ranges::any_of(context_.table.buckets_of(tensor), is_in_flight)) {
      handover.in_flight.push_back(tensor);
    }
  }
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
        backend.allocate_state(DType::kFloat32, context_.table.whole_size(tensor));
    const int owner = state_.owners()[tensor];
    if (owner == context_.plan.mesh.dp_rank()) {
      backend.copy_one(full, changes.at(tensor).value_or(TensorView{}));
    }
    broadcast_tensors(*context_.dp_group, {&full, 1}, {&owner, 1});
    backend.scale({&full, 1}, 1 / gradient.scale);
    for (const std::size_t bucket : context_.table.buckets_of(tensor)) {
      for (const Segment& s : context_.table.shard_segments(bucket)) {
        if (s.tensor != tensor) continue;
        backend.copy(
            context_.copies_from_whole(tensor, full, s.begin, gradient.sums.sum_of(bucket, s)));
      }
    }
  }
}

void CustomUpdater::round_masters() {
  FullTensors weights;
  for (const std::size_t t : with_full_weights()) weights[t] = context_.table[t].weight;
  with_masters(weights, [&](auto pairs) {
    // Lost masters read as zeros, which must not reach the weights.
    if (state_.failure().empty()) context_.backend->copy(reversed(std::move(pairs)));
  });
  for (const auto& [tensor, weight] : weights) state_.note_rounded(tensor);
}

// On a GPU, a weight's first use must also wait for what was done to it besides the broadcast.
void CustomUpdater::mark_own_stream() {
  PendingWeights& pending = context_.pending_weights;
  const std::size_t buckets = context_.table.buckets().size();
  for (std::size_t bucket = 0; bucket < buckets; ++bucket) {
    const std::size_t first = context_.table.buckets()[bucket].segments.front().tensor;
    const bool is_tied = std::ranges::count(context_.ties, first, &Tie::tensor) > 0;
    if (bucket == 0 || is_tied || context_.dp_group->size() == 1) {
      pending.add(bucket, context_.backend->mark());
    }
  }
}

void CustomUpdater::finish_update(EngineCore& engine, const std::string& failure,
                                  const GradientChanges& changes) {
  engine.errors().guarded([&] {
    wait_for_gradients();
    const ControlExchange exchange =
        context_.coordinator.rendezvous({.call = Call::kEndOfCustomStep,
                                         .fatal = !failure.empty(),
                                         .changed_gradients = !changes.empty()},
                                        failure);
    round_masters();
    scatter_slices(context_, state_);
    scatter_to_shards();
    if (state_.store()) state_.store()->evict_all();
    require_state_intact(context_, state_);
    // Replicas get the first shard group's result too. They would drift apart if the optimizer drew
    // random numbers, or rounded differently on another node.
    broadcast_from_owners(context_, unsplit(state_.has_owner()), state_.owners());
    for (const Tie& tie : context_.ties) {
      context_.pending_weights.wait_for(context_.table.buckets_of(tie.tensor));
    }
    context_.broadcast_tied_weights();
    if (exchange.any(&ControlMessage::changed_gradients)) follow_gradients(engine, changes);
    if (context_.plan.overlap_step) mark_own_stream();
  });
}

void CustomUpdater::gather_masters(const std::vector<TensorView>& full) {
  state_.grow();
  require_agreement(*context_.dp_group, {state_.owners_signature()});
  for (const std::size_t t : where(state_.has_owner())) {
    const bool is_split = context_.table.split_of(t) != nullptr;
    // An empty slice has no data, but its rank must take part all the same.
    if (is_split ? !context_.table.dtypes(t).has_master() : full[t].data == nullptr) continue;
    const TensorView whole =
        is_split ? context_.backend->allocate_state(DType::kFloat32, context_.table.whole_size(t))
                 : full[t];
    if (state_.owns(t)) context_.backend->copy_one(whole, state_.open(t));
    broadcast_tensors(*context_.dp_group, {&whole, 1}, state_.owners().subspan(t, 1));
    if (is_split) context_.backend->copy(context_.copies_from_whole(t, whole, 0, full[t]));
  }
}

}  // namespace shardwise
