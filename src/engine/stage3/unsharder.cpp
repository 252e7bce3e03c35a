#include "engine/stage3/unsharder.h"

#include <algorithm>
#include <numeric>

#include "comm/messages.h"
#include "comm/wait.h"
#include "engine/stage3/write_back.h"
#include "util/digest.h"
#include "util/lists.h"
#include "util/profiler.h"
#include "util/text.h"

namespace shardwise {

Unsharder::Unsharder(EngineContext& context)
    : context_(context), states_(context.partition.units.size()) {
  context.coordinator.connect(*this);
  for (std::size_t inner = 0; inner < states_.size(); ++inner) {
    std::optional<std::size_t> unit = inner;
    for (; unit; unit = context.partition.units[*unit].parent) states_[*unit].last_inner = inner;
  }
}

bool Unsharder::is_in_use(std::size_t unit) const {
  const State& state = states_.at(unit);
  return state.entered > 0 || state.opened > 0 || in_backward_.contains(unit);
}

bool Unsharder::has_unit_in_use() const {
  return std::ranges::any_of(in_memory_, [&](std::size_t unit) { return is_in_use(unit); });
}

bool Unsharder::is_in_pass() const {
  return is_in_backward_ || context_.coordinator.is_in(Activity::kForward);
}

void Unsharder::begin_forward() {
  if (forwards_++ == 0) context_.coordinator.set(Activity::kForward, true);
}

void Unsharder::abandon_forward() {
  if (--forwards_ == 0) context_.coordinator.set(Activity::kForward, false);
}

void Unsharder::end_forward(bool expects_backward) {
  abandon_forward();
  if (is_in_backward_ || !errors().is_intact()) return;
  if (forwards_ == 0 && expects_backward) ++graphs_left_;
  errors().guarded([&] { context_.coordinator.end_pass(expects_backward); });
}

void Unsharder::begin_backward(std::uint64_t reached) {
  is_in_backward_ = true;
  reached_ = reached;
}

void Unsharder::end_backward() {
  graphs_left_ = std::max(graphs_left_ - 1, 0);
  is_graph_used_ = graphs_left_ == 0;
  release_all(/*spares_kept=*/context_.plan.reshard_after == ReshardAfter::kStep);
  // An engine that has got gradients ends the pass itself.
  if (context_.coordinator.is_in(Activity::kBackward)) return;
  errors().guarded([&] { context_.coordinator.end_pass(/*expects_backward=*/false); });
}

void Unsharder::enter(std::size_t unit, bool on_demand) {
  unshard(unit, on_demand, /*begins_backward=*/false);
  ++states_[unit].entered;
  entered_.insert(unit);
  update_access(unit);
}

Unsharder::Units Unsharder::leave(std::size_t unit, bool stays) {
  --states_.at(unit).entered;
  entered_.extract(unit);
  update_access(unit);
  save_edits(unit, is_in_pass());
  if (!is_in_backward_) {
    if (stays)
      graph_ = digest(std::to_string(unit), std::exchange(is_graph_used_, false) ? 0 : graph_);
    states_[unit].is_kept =
        stays && is_in_pass() && context_.plan.reshard_after != ReshardAfter::kForward;
  }
  if (!stays) release_if_idle(unit);
  return {entered_.begin(), entered_.end()};
}

void Unsharder::enter_backward(std::size_t unit, const Units& enclosing) {
  for (const std::size_t other : std::set(in_backward_)) {
    if (!are_nested(other, unit) && !contains(enclosing, other)) leave_backward(other);
  }
  unshard(unit, /*on_demand=*/false, /*begins_backward=*/true);
  in_backward_.insert(unit);
  update_access(unit);
}

void Unsharder::leave_backward(std::size_t unit) {
  in_backward_.erase(unit);
  states_[unit].is_kept = context_.plan.reshard_after == ReshardAfter::kStep;
  update_access(unit);
  save_edits(unit, /*in_pass=*/true);
}

void Unsharder::unshard(std::size_t unit, bool on_demand, bool begins_backward) {
  const bool in_pass = is_in_pass();
  const Call call = is_in_backward_ ? Call::kBackward : (in_pass ? Call::kForward : Call::kUse);
  const Unit& described = context_.partition.units.at(unit);
  const CurrentCall current(begins_backward ? "backward" : (on_demand ? "use" : "forward"),
                            described.name);
  errors().guarded([&] {
    if (is_in_use(unit)) return;
    const ProfilerRange range("unshard", described.name);
    for (const std::size_t other : std::set(in_memory_)) {
      if (is_in_use(other) || states_[other].is_kept) continue;
      save_edits(other, /*in_pass=*/false);
      if (!are_nested(other, unit)) release_if_idle(other);
    }
    const bool is_missing = !in_memory_.contains(unit);
    const std::int64_t bytes = is_missing ? context_.table.bytes_in(described) : 0;
    gathered_ += bytes;
    if (on_demand) gathered_on_demand_ += bytes;

    // A backward pass takes the units from last to first, but enters the outer ones first.
    const std::size_t order = begins_backward ? states_.size() - states_[unit].last_inner : unit;
    const auto next = on_demand ? std::nullopt : predict_after({unit, is_in_backward_});
    // The exchange comes even if the unit is here, since another rank may lack it.
    context_.coordinator.ask_for_unit({.call = call,
                                       .in_pass = in_pass,
                                       .order = static_cast<std::uint32_t>(order),
                                       .unit = unit,
                                       .prefetch = next.value_or(kNoUnit),
                                       .settings = is_in_backward_ ? graph_ ^ reached_ : 0});
    if (!on_demand) read_ahead_of({unit, is_in_backward_});
  });
}

void Unsharder::before_exchange(ControlMessage& message) const {
  message.has_own_collectives = has_own_collectives_;
  message.has_full_weights = !in_memory_.empty();
  message.wants_unit = message.is_at_unit() && needs_gather(message.unit);
}

void Unsharder::serve_unit(const ControlExchange& exchange, const ControlMessage& mine) {
  const bool waits_to_edit = mine.call == Call::kEdit || mine.call == Call::kShardEdit;
  was_overtaken_ |= waits_to_edit && !mine.in_pass && exchange.turn().in_pass;
  const std::size_t unit = exchange.turn().unit;
  const bool is_missing = mine.is_at_unit() && mine.unit == unit && !in_memory_.contains(unit);
  const FullTensors full = is_missing ? memory_of(unit) : FullTensors{};
  if (is_missing && !mine.wants_unit) {
    context_.shards.finish_all_gather(std::exchange(prefetch_, std::nullopt)->messages, full);
  }
  if (exchange.any([&](const ControlMessage& m) { return m.wants_unit && m.unit == unit; })) {
    context_.shards.all_gather(unit, full);
  }
  if (is_missing) in_memory_.insert(unit);

  const std::size_t next = exchange.turn().prefetch;
  if (next == kNoUnit) return;
  drop_prefetch();
  prefetch_ = {next, context_.shards.start_all_gather(next)};
  // A rank that waits in a step is about to change the shards.
  if (!mine.is_at_unit()) drop_prefetch();
}

std::optional<std::size_t> Unsharder::predict_after(UnitPass pass) {
  if (last_pass_ && last_pass_->first != pass.first) successors_[*last_pass_] = pass.first;
  last_pass_ = pass;
  const auto found = successors_.find(pass);
  if (found == successors_.end()) return std::nullopt;
  const std::size_t next = found->second;
  // The root starts a new call of the model, which may never come.
  if (next == 0 || !needs_gather(next) || context_.plan.mesh.shard_size == 1) return std::nullopt;
  return next;
}

// A unit that is prefetched has left the disk already, so the disk is then two units ahead.
void Unsharder::read_ahead_of(UnitPass pass) {
  for (int step = 0; step < 2; ++step) {
    const auto found = successors_.find(pass);
    if (found == successors_.end() || found->second == 0) return;
    const std::size_t next = pass.first = found->second;
    if (needs_gather(next)) return context_.shards.read_ahead(next);
  }
}

bool Unsharder::encloses(std::size_t outer, std::size_t inner) const {
  std::optional<std::size_t> unit = inner;
  while (unit && *unit != outer) unit = context_.partition.units[*unit].parent;
  return unit.has_value();
}

FullTensors Unsharder::memory_of(std::size_t unit) const {
  const std::vector<std::size_t>& tensors = context_.partition.units[unit].tensors;
  const std::vector<TensorView> views = memory_->memory(unit);
  FullTensors full;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const Parameter& p = context_.table[tensors[i]];
    if (i >= views.size() || views[i].size != p.weight.size || views[i].dtype != p.weight.dtype) {
      throw Error(concat("the memory given for '", p.name, "' has another size or dtype"));
    }
    full[tensors[i]] = views[i];
  }
  return full;
}

void Unsharder::update_access(std::size_t unit) {
  const bool readable = is_in_use(unit);
  if (std::exchange(states_[unit].readable, readable) == readable) return;
  memory_->set_readable(unit, readable);
}

void Unsharder::save_edits(std::size_t unit, bool in_pass) {
  if (states_[unit].opened > 0 || !errors().is_intact()) return;
  errors().guarded([&] {
    const auto order = static_cast<std::uint32_t>(is_in_backward_ ? states_.size() - unit : unit);
    while (!memory_->edited(unit).empty()) {
      context_.coordinator.wait_for_turn(
          {.call = Call::kEdit, .in_pass = in_pass, .order = in_pass ? order : 0, .unit = unit});
    }
  });
}

void Unsharder::serve_edit(const ControlExchange& exchange) {
  UnitEdits edits{.unit = exchange.turn().unit};
  const bool has_it = memory_ != nullptr && in_memory_.contains(edits.unit);
  if (has_it) {
    edits.edited = memory_->edited(edits.unit);  // This may move a tensor.
    edits.full = memory_of(edits.unit);
  }
  drop_prefetch();

  const int asker = exchange.rank_in_turn();
  const bool merges = exchange.turn().in_pass;
  const WriteBack done = write_back(context_, edits, merges ? std::nullopt : std::optional(asker));
  if (has_it) memory_->mark_saved(edits.unit, done.positions);
  const bool was_overtaken = std::exchange(was_overtaken_, false);
  if (merges || asker != context_.dp_group->rank() || done.positions.empty()) return;

  const std::size_t tensor = context_.partition.units[edits.unit].tensors[done.positions.front()];
  const std::string change = concat("rank ", asker, " changed '", context_.table[tensor].name, "'");
  const std::string_view remedy = ". Change it on every rank, or inside `with opt.gathered():`";
  if (asker != 0) {
    errors().defer(concat(change, " but rank 0 did not, so the change was undone", remedy));
  } else if (was_overtaken && !done.was_on_all_ranks) {
    errors().defer(
        concat(change, " alone, after other ranks had gone on with the old values", remedy));
  }
}

void Unsharder::write_back_all() {
  for (const std::size_t unit : std::set(in_memory_)) save_edits(unit, is_in_pass());
}

void Unsharder::release_if_idle(std::size_t unit) {
  if (is_in_use(unit) || states_[unit].is_kept || !in_memory_.contains(unit)) return;
  if (memory_->release(unit)) in_memory_.erase(unit);
}

void Unsharder::drop_prefetch() {
  if (!prefetch_) return;
  context_.shards.finish_all_gather(std::exchange(prefetch_, std::nullopt)->messages, {});
}

void Unsharder::release_idle() {
  graphs_left_ = 0;
  is_graph_used_ = true;
  release_all(/*spares_kept=*/false);
}

void Unsharder::release_all(bool spares_kept) {
  is_in_backward_ = false;
  for (const std::size_t unit : std::set(in_backward_)) leave_backward(unit);
  write_back_all();
  for (const std::size_t unit : std::set(in_memory_)) {
    states_[unit].is_kept &= spares_kept;
    release_if_idle(unit);
  }
  drop_prefetch();
  if (last_pass_) successors_.erase(*std::exchange(last_pass_, std::nullopt));
}

void Unsharder::refresh() {
  if (!context_.coordinator.had_full_weights()) return;
  errors().guarded([&] {
    std::vector<bool> held(states_.size());
    for (const std::size_t unit : in_memory_) held[unit] = true;
    for (const std::size_t unit : where(any_of_ranks(*context_.dp_group, held))) {
      context_.shards.all_gather(unit, held[unit] ? memory_of(unit) : FullTensors{});
      std::vector<std::size_t> positions(context_.partition.units[unit].tensors.size());
      std::iota(positions.begin(), positions.end(), 0);
      if (held[unit]) memory_->mark_saved(unit, positions);
    }
  });
}

std::optional<std::vector<Range>> Unsharder::idle_pieces(std::size_t tensor) {
  const std::size_t unit = context_.table.unit_of(tensor).value();
  if (is_in_pass() || is_in_use(unit)) return std::nullopt;
  if (in_memory_.contains(unit)) save_edits(unit, /*in_pass=*/false);
  states_[unit].is_kept = false;
  release_if_idle(unit);
  if (in_memory_.contains(unit)) return std::nullopt;
  return context_.shards.pieces_of(tensor);
}

bool Unsharder::agree_on_shard_edit(const std::string& description) {
  return errors().guarded([&] {
    const ControlExchange all = context_.coordinator.wait_for_turn(
        {.call = Call::kShardEdit, .settings = digest(description)});
    const bool agree = all.is_of_one_engine() && all.all_equal(&ControlMessage::settings) &&
                       all.all([](const ControlMessage& m) { return m.call == Call::kShardEdit; });
    drop_prefetch();
    if (agree) context_.shards.note_edit();
    was_overtaken_ &= !agree;
    return agree;
  });
}

void Unsharder::end_shard_edit(const std::vector<const Unsharder*>& operands) {
  bool uses_disk = false;
  std::string failure;
  for (const Unsharder* operand : operands) {
    uses_disk |= operand->context_.shards.is_on_disk();
    if (failure.empty()) failure = operand->context_.shards.failure();
  }
  if (uses_disk) context_.coordinator.fail_anywhere_if_any(failure);
}

bool Unsharder::gathers_much_on_demand() const {
  // Saving, loading or initialising a model gathers it a few times, and is no habit.
  constexpr std::int64_t kWholeModels = 8;
  if (4 * gathered_on_demand_ < gathered_ || context_.plan.mesh.shard_size == 1) return false;
  return gathered_on_demand_ >
         kWholeModels * context_.shards.bytes() * context_.plan.mesh.shard_size;
}

void Unsharder::agree_on(Call call, const Units& units) {
  const std::vector<std::string> signature = mapped(units, [&](std::size_t unit) {
    return "the weights of " + context_.partition.units.at(unit).name + " gathered";
  });
  const ControlMessage message{.call = call, .settings = digest(join(signature))};
  if (!context_.coordinator.rendezvous(message).all_equal(&ControlMessage::settings)) {
    require_agreement(*context_.dp_group, signature);
  }
  drop_prefetch();
}

void Unsharder::open(const Units& units) {
  errors().guarded([&] {
    write_back_all();
    agree_on(Call::kOpen, units);
    for (const std::size_t unit : units) {
      const bool is_missing = !in_memory_.contains(unit);
      context_.shards.all_gather(unit, is_missing ? memory_of(unit) : FullTensors{});
      in_memory_.insert(unit);
      ++states_[unit].opened;
      update_access(unit);
    }
  });
}

void Unsharder::keep(const Units& units) {
  errors().guarded([&] {
    agree_on(Call::kKeep, units);
    for (const std::size_t unit : units) {
      const FullTensors full = memory_of(unit);
      context_.broadcast_among_holders(full);
      context_.shards.keep(unit, full);
    }
  });
}

void Unsharder::close(const Units& units) {
  for (const std::size_t unit : units) {
    --states_.at(unit).opened;
    update_access(unit);
    release_if_idle(unit);
  }
}

}  // namespace shardwise
