#include "engine/unsharder.h"

#include "comm/messages.h"
#include "comm/wait.h"
#include "util/digest.h"
#include "util/lists.h"
#include "util/text.h"

namespace shardwise {

bool Unsharder::is_in_use(std::size_t unit) const {
  return states_.at(unit).pins > 0 || in_backward_.contains(unit);
}

void Unsharder::enter_forward(std::size_t unit, bool recomputing, UnitMemory& memory) {
  unshard(Call::kForward, {unit, recomputing}, memory);
  ++states_[unit].pins;
  in_forward_.insert(unit);
  update_access(unit, memory);
}

Unsharder::Units Unsharder::leave_forward(std::size_t unit, bool expects_backward,
                                          UnitMemory& memory) {
  --states_.at(unit).pins;
  in_forward_.extract(unit);
  update_access(unit, memory);
  if (!expects_backward) release_if_idle(unit, memory);
  return {in_forward_.begin(), in_forward_.end()};
}

void Unsharder::enter_backward(std::size_t unit, const Units& enclosing, UnitMemory& memory) {
  for (const std::size_t other : std::set(in_backward_)) {
    if (encloses(other, unit) || contains(enclosing, other)) continue;
    in_backward_.erase(other);
    update_access(other, memory);
  }
  unshard(Call::kBackward, {unit, true}, memory);
  in_backward_.insert(unit);
  update_access(unit, memory);
}

void Unsharder::unshard(Call call, UnitPass pass, UnitMemory& memory) {
  const std::size_t unit = pass.first;
  const CurrentCall current(call == Call::kForward ? "forward" : "backward",
                            context_.partition.units.at(unit).name);
  context_.coordinator.errors().guarded([&] {
    if (is_in_use(unit)) return;
    for (const std::size_t other : std::set(in_memory_)) {
      if (!encloses(other, unit) && !encloses(unit, other)) release_if_idle(other, memory);
    }
    const bool is_missing = !in_memory_.contains(unit);
    const bool is_on_its_way = prefetch_ && prefetch_->unit == unit;
    const ControlExchange exchange =
        context_.coordinator.reach_unit({.call = call,
                                         .wants_unit = is_missing && !is_on_its_way,
                                         .unit = unit,
                                         .prefetch = predict_after(pass).value_or(kNoUnit)});

    const FullTensors full = is_missing ? memory_of(unit, memory) : FullTensors{};
    if (is_on_its_way) {
      context_.shards.finish_all_gather(std::exchange(prefetch_, std::nullopt)->messages, full);
    }
    if (exchange.any(&ControlMessage::wants_unit)) context_.shards.all_gather(unit, full);
    in_memory_.insert(unit);
    if (const std::size_t next = exchange.leader().prefetch; next != kNoUnit) {
      drop_prefetch();
      prefetch_ = {next, context_.shards.start_all_gather(next)};
    }
    context_.coordinator.send_agreed_buckets(exchange);
  });
}

std::optional<std::size_t> Unsharder::predict_after(UnitPass pass) {
  if (last_pass_ && last_pass_->first != pass.first) successors_[*last_pass_] = pass.first;
  last_pass_ = pass;
  const auto found = successors_.find(pass);
  if (found == successors_.end()) return std::nullopt;
  const std::size_t next = found->second;
  // The root starts a new call of the model, which may never come.
  const bool is_pointless =
      next == 0 || in_memory_.contains(next) || context_.plan.mesh.shard_size == 1;
  if (is_pointless || (prefetch_ && prefetch_->unit == next)) return std::nullopt;
  return next;
}

bool Unsharder::encloses(std::size_t outer, std::size_t inner) const {
  std::optional<std::size_t> unit = inner;
  while (unit && *unit != outer) unit = context_.partition.units[*unit].parent;
  return unit.has_value();
}

FullTensors Unsharder::memory_of(std::size_t unit, UnitMemory& memory) const {
  const std::vector<std::size_t>& tensors = context_.partition.units[unit].tensors;
  const std::vector<TensorView> views = memory.memory(unit);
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

void Unsharder::update_access(std::size_t unit, UnitMemory& memory) {
  const bool readable = is_in_use(unit);
  if (std::exchange(states_[unit].readable, readable) == readable) return;
  memory.set_readable(unit, readable);
}

void Unsharder::release_if_idle(std::size_t unit, UnitMemory& memory) {
  if (!is_in_use(unit) && in_memory_.erase(unit) > 0) memory.release(unit);
}

void Unsharder::drop_prefetch() {
  if (!prefetch_) return;
  context_.shards.finish_all_gather(std::exchange(prefetch_, std::nullopt)->messages, {});
}

void Unsharder::release_idle(UnitMemory& memory) {
  in_backward_.clear();
  for (const std::size_t unit : std::set(in_memory_)) {
    update_access(unit, memory);
    release_if_idle(unit, memory);
  }
  drop_prefetch();
  if (last_pass_) successors_.erase(*std::exchange(last_pass_, std::nullopt));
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

void Unsharder::open(const Units& units, UnitMemory& memory) {
  context_.coordinator.errors().guarded([&] {
    agree_on(Call::kOpen, units);
    for (const std::size_t unit : units) {
      const bool is_missing = !in_memory_.contains(unit);
      context_.shards.all_gather(unit, is_missing ? memory_of(unit, memory) : FullTensors{});
      in_memory_.insert(unit);
      ++states_[unit].pins;
      update_access(unit, memory);
    }
  });
}

void Unsharder::keep(const Units& units, UnitMemory& memory) {
  context_.coordinator.errors().guarded([&] {
    agree_on(Call::kKeep, units);
    for (const std::size_t unit : units) {
      const FullTensors full = memory_of(unit, memory);
      broadcast_tensors(*context_.dp_group, mapped(full, &FullTensors::value_type::second));
      context_.shards.keep(unit, full);
    }
  });
}

void Unsharder::close(const Units& units, UnitMemory& memory) {
  for (const std::size_t unit : units) {
    --states_.at(unit).pins;
    update_access(unit, memory);
    release_if_idle(unit, memory);
  }
}

}  // namespace shardwise
