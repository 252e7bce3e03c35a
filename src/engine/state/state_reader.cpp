#include "engine/state/state_reader.h"

#include <algorithm>
#include <utility>

#include "comm/messages.h"
#include "util/digest.h"
#include "util/lists.h"
#include "util/text.h"

namespace shardwise {

StateReader::StateReader(Checkpointable& engine, Coordinator& coordinator) : engine_(engine) {
  coordinator.connect(Read::Kind::kState, [this](const Read& read, int, bool wanted) {
    if (!is_same_on_all_ranks(wanted)) return;
    serve_array(read, wanted);
    if (!engine_.context().plan.placement.uses_disk()) return;
    failure_ = first_error(*engine_.context().dp_group, engine_.state().failure());
  });
  coordinator.connect(Read::Kind::kCustomState, [this](const Read& read, int, bool wanted) {
    if (!is_same_on_all_ranks(wanted)) return;
    Communicator& ranks = *engine_.context().dp_group;
    const std::string mine = ranks.rank() == read.owner ? custom_state_(read.number) : "";
    std::string bytes = broadcast_text(ranks, mine, read.owner);
    if (wanted) bytes_ = std::move(bytes);
  });
}

// Loads and edits need no other rank, so one that is ahead of the reader may have made them.
bool StateReader::is_same_on_all_ranks(bool wanted) {
  const EngineContext& context = engine_.context();
  OptimizerState& state = engine_.state();
  const std::vector<std::uint64_t> all = gather_values(
      *context.dp_group, digest(state.history(context.table.size()), state.loads_since_step()));
  const bool is_same = are_equal(all);
  if (wanted) is_outdated_ = !is_same;
  return is_same;
}

void StateReader::ask(const Read& read) {
  engine_.context().coordinator.ask(read);
  if (!is_outdated_) return;
  throw InvalidInput(
      "another rank has loaded or changed its part of the optimizer's state, and this rank has "
      "not, so the state cannot be read. Before such a change, read it on every rank");
}

void StateReader::serve_array(const Read& read, bool wanted) {
  const EngineContext& context = engine_.context();
  OptimizerState& state = engine_.state();
  state.grow();
  const bool is_whole = state.joins_slices(read.tensor);
  TensorView full = context.backend->allocate_state(
      DType::kFloat32,
      is_whole ? context.table.whole_size(read.tensor) : context.table[read.tensor].weight.size);
  state.gather(read.tensor, state.array_names()[read.number], full);
  if (!is_whole) full = context.join_slices(read.tensor, full);
  if (wanted) array_ = std::move(full);
}

TensorView StateReader::gather(std::size_t tensor, std::string_view array) {
  engine_.errors().require_intact();
  OptimizerState& state = engine_.state();
  const std::string& name = engine_.context().table.at(tensor).name;
  if (!contains(state.arrays_of(tensor), array)) {
    throw InvalidInput(concat("the optimizer has no state '", array, "' for '", name, "'"));
  }
  const std::vector<std::string_view> names = state.array_names();
  const auto number = static_cast<std::size_t>(std::ranges::find(names, array) - names.begin());
  const Read read{.kind = Read::Kind::kState, .tensor = tensor, .number = number};
  if (state.is_replicated()) {
    serve_array(read, /*wanted=*/true);
    failure_ = state.failure();
  } else {
    ask(read);
  }
  if (!failure_.empty()) throw Error(std::exchange(failure_, ""));
  return std::exchange(array_, {});
}

std::string StateReader::custom_state(std::size_t optimizer, int owner) {
  ask({.kind = Read::Kind::kCustomState, .number = optimizer, .owner = owner});
  return std::exchange(bytes_, "");
}

}  // namespace shardwise
