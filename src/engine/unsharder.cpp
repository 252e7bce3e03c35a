#include "engine/unsharder.h"

#include <algorithm>

#include "engine/context/bucket_all_gather.h"
#include "shardwise/error.h"
#include "util/text.h"

namespace shardwise {

Gatherer::Gatherer(Workspace& space, Collector& collector)
    : space_(space), collector_(collector), states_(space.partition.units.size()) {}

bool Gatherer::is_in_use(std::size_t unit) const {
  return states_.at(unit).pins > 0 || in_backward_.contains(unit);
}

void Gatherer::enter_forward(std::size_t unit, bool recomputing, UnitHost& host) {
  if (!is_in_use(unit)) bring(Call::kForward, {unit, recomputing}, host);
  ++states_[unit].pins;
  in_forward_.insert(unit);
  update_access(unit, host);
}

std::vector<std::size_t> Gatherer::leave_forward(std::size_t unit, bool expects_backward,
                                                 UnitHost& host) {
  --states_.at(unit).pins;
  in_forward_.extract(unit);
  update_access(unit, host);
  if (!expects_backward) release_if_idle(unit, host);
  return {in_forward_.begin(), in_forward_.end()};
}

void Gatherer::enter_backward(std::size_t unit, std::span<const std::size_t> enclosing,
                              UnitHost& host) {
  for (const std::size_t other : std::set(in_backward_)) {
    if (encloses(other, unit) || std::ranges::count(enclosing, other) > 0) continue;
    in_backward_.erase(other);
    update_access(other, host);
  }
  if (!is_in_use(unit)) bring(Call::kBackward, {unit, true}, host);
  in_backward_.insert(unit);
  update_access(unit, host);
}

void Gatherer::bring(Call call, Turn turn, UnitHost& host) {
  const std::size_t unit = turn.first;
  for (const std::size_t other : std::set(in_memory_)) {
    if (!encloses(other, unit) && !encloses(unit, other)) release_if_idle(other, host);
  }
  const bool is_missing = !in_memory_.contains(unit);
  const bool is_on_its_way = prefetch_ && prefetch_->unit == unit;
  const RollCall roll = collector_.reach({.call = call,
                                          .wants_unit = is_missing && !is_on_its_way,
                                          .unit = unit,
                                          .prefetch = predict_after(turn).value_or(kNoUnit)});

  const Wholes wholes = is_missing ? memory_of(unit, host) : Wholes{};
  if (is_on_its_way) {
    space_.shards.finish_gather(std::exchange(prefetch_, std::nullopt)->arrivals, wholes);
  }
  if (roll.any(&Header::wants_unit)) space_.shards.gather(unit, wholes);
  in_memory_.insert(unit);
  if (const std::size_t next = roll.leader().prefetch; next != kNoUnit) {
    drop_prefetch();
    prefetch_ = {next, space_.shards.start_gather(next)};
  }
  collector_.send_agreed_buckets(roll);
}

std::optional<std::size_t> Gatherer::predict_after(Turn turn) {
  if (last_turn_ && last_turn_->first != turn.first) successors_[*last_turn_] = turn.first;
  last_turn_ = turn;
  const auto found = successors_.find(turn);
  if (found == successors_.end()) return std::nullopt;
  const std::size_t next = found->second;
  // The root starts a new call of the model, which may never come.
  const bool is_pointless =
      next == 0 || in_memory_.contains(next) || space_.plan.mesh.group_size == 1;
  if (is_pointless || (prefetch_ && prefetch_->unit == next)) return std::nullopt;
  return next;
}

bool Gatherer::encloses(std::size_t outer, std::size_t inner) const {
  std::optional<std::size_t> unit = inner;
  while (unit && *unit != outer) unit = space_.partition.units[*unit].parent;
  return unit.has_value();
}

Wholes Gatherer::memory_of(std::size_t unit, UnitHost& host) const {
  const std::vector<std::size_t>& tensors = space_.partition.units[unit].tensors;
  const std::vector<TensorView> memory = host.memory(unit);
  Wholes wholes;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const Parameter& p = space_.table[tensors[i]];
    if (i >= memory.size() || memory[i].size != p.weight.size ||
        memory[i].dtype != p.weight.dtype) {
      throw Error(concat("the memory given for '", p.name, "' has another size or dtype"));
    }
    wholes[tensors[i]] = memory[i];
  }
  return wholes;
}

void Gatherer::update_access(std::size_t unit, UnitHost& host) {
  const bool readable = is_in_use(unit);
  if (std::exchange(states_[unit].readable, readable) != readable)
    host.set_readable(unit, readable);
}

void Gatherer::release_if_idle(std::size_t unit, UnitHost& host) {
  if (!is_in_use(unit) && in_memory_.erase(unit) > 0) host.release(unit);
}

void Gatherer::drop_prefetch() {
  if (prefetch_) space_.shards.finish_gather(std::exchange(prefetch_, std::nullopt)->arrivals, {});
}

void Gatherer::release_idle(UnitHost& host) {
  in_backward_.clear();
  for (const std::size_t unit : std::set(in_memory_)) {
    update_access(unit, host);
    release_if_idle(unit, host);
  }
  drop_prefetch();
  if (last_turn_) successors_.erase(*std::exchange(last_turn_, std::nullopt));
}

void Gatherer::open(std::span<const std::size_t> units, UnitHost& host) {
  drop_prefetch();
  for (const std::size_t unit : units) {
    State& state = states_.at(unit);
    space_.shards.gather(unit, in_memory_.contains(unit) ? Wholes{} : memory_of(unit, host));
    in_memory_.insert(unit);
    ++state.pins;
    update_access(unit, host);
  }
}

void Gatherer::keep(std::span<const std::size_t> units, UnitHost& host) {
  drop_prefetch();
  for (const std::size_t unit : units) {
    const Wholes wholes = memory_of(unit, host);
    std::vector<TensorView> tensors;
    for (const auto& [tensor, whole] : wholes) tensors.push_back(whole);
    broadcast_tensors(*space_.world, tensors);
    space_.shards.keep(unit, wholes);
  }
}

void Gatherer::close(std::span<const std::size_t> units, UnitHost& host) {
  for (const std::size_t unit : units) {
    --states_.at(unit).pins;
    update_access(unit, host);
    release_if_idle(unit, host);
  }
}

}  // namespace shardwise
