#include "engine/state/state_edits.h"

#include "shardwise/error.h"
#include "util/lists.h"
#include "util/text.h"

namespace shardwise {
namespace {

void check_edit(Checkpointable& engine, const StateEdit& edit) {
  const EngineContext& context = engine.context();
  const Parameter& p = context.table[edit.tensor];
  const auto refuse = [&](const auto&... why) {
    throw InvalidInput(concat("the optimizer state of '", p.name, "' cannot be changed: ", why...));
  };
  if (context.plan.compressed) refuse("a compressed optimizer's depends on its phase");
  if (!context.table.is_placed(edit.tensor)) refuse("it has been frozen from the start");
  if (edit.updates.value_or(0) < 0) refuse("its step count would be negative");
  for (const auto& [array, values] : edit.values) {
    if (array == kMasterName || !contains(engine.state().array_names(), array)) {
      refuse("this rule keeps no '", array, "'");
    }
    if (values.dtype != DType::kFloat32 || values.size != p.weight.size) {
      refuse("'", array, "' must have the parameter's ", counted(p.weight.size, "element"));
    }
  }
}

void record_edit(OptimizerState& state, const StateEdit& edit) {
  StepCounts& counts = state.counts(edit.tensor);
  if (edit.reset) counts.updates = counts.syncs = 0;
  counts.updates = edit.updates.value_or(counts.updates);
  if (edit.reset) {
    for (const std::string_view array : state.array_names()) state.note_edit(edit.tensor, array, 0);
  }
  for (const auto& [array, factor] : edit.factors) state.note_edit(edit.tensor, array, factor);
  for (const auto& [array, values] : edit.values) {
    state.require(edit.tensor, array);
    state.note_edit(edit.tensor, array, std::nullopt);
  }
}

void apply_edit(Backend& backend, const StateEdit& edit, const StatePiece& piece) {
  if (const auto values = edit.values.find(piece.array); values != edit.values.end()) {
    return backend.copy_one(piece.values, values->second.slice(piece.begin, piece.values.size));
  }
  const auto given = edit.factors.find(piece.array);
  const float factor = given == edit.factors.end() ? 1 : given->second;
  if (edit.reset || factor == 0) {
    backend.zero(piece.values);
  } else if (factor != 1) {
    backend.scale({&piece.values, 1}, factor);
  }
}

}  // namespace

std::vector<TensorOutline> state_outline(Checkpointable& engine) {
  OptimizerState& state = engine.state();
  const TensorTable& table = engine.context().table;
  state.grow();
  std::vector<TensorOutline> outline;
  for (std::size_t tensor = 0; tensor < table.size(); ++tensor) {
    const std::vector<std::string_view> arrays = state.arrays_of(tensor);
    outline.push_back(
        {state.counts(tensor), {arrays.begin(), arrays.end()}, table.is_placed(tensor)});
  }
  return outline;
}

void edit_state(Checkpointable& engine, const std::vector<StateEdit>& edits) {
  engine.errors().guarded([&] {
    OptimizerState& state = engine.state();
    for (const StateEdit& edit : edits) check_edit(engine, edit);
    std::map<std::size_t, const StateEdit*> by_tensor;
    for (const StateEdit& edit : edits) by_tensor[edit.tensor] = &edit;
    for (const auto& [tensor, edit] : by_tensor) record_edit(state, *edit);
    state.visit(Access::kUpdate, [&](std::span<const StatePiece> pieces) {
      for (const StatePiece& piece : pieces) {
        const auto edit = by_tensor.find(piece.tensor);
        if (edit == by_tensor.end() || piece.array == kMasterName) continue;
        apply_edit(*engine.context().backend, *edit->second, piece);
      }
    });
  });
}

std::vector<std::size_t> adopt_masters(Checkpointable& engine,
                                       const std::map<std::size_t, TensorView>& masters) {
  std::set<std::size_t> tensors;
  for (const auto& [tensor, master] : masters) {
    const Parameter& p = engine.context().table.at(tensor);
    if (master.dtype != DType::kFloat32 || master.size != p.weight.size) {
      throw InvalidInput(concat("the master of '", p.name, "' must be fp32, and of its size"));
    }
    tensors.insert(tensor);
  }
  const auto slice = [&](std::size_t tensor, std::int64_t begin, std::int64_t size) {
    return masters.at(tensor).slice(begin, size);
  };
  return read_masters(engine, tensors, slice);
}

std::vector<std::size_t> read_masters(Checkpointable& engine, const std::set<std::size_t>& tensors,
                                      const MasterSource& source) {
  EngineContext& context = engine.context();
  OptimizerState& state = engine.state();
  state.grow();
  std::vector<std::size_t> left;
  for (const std::size_t tensor : tensors) {
    context.table.is_placed(tensor) ? state.require(tensor, kMasterName) : left.push_back(tensor);
  }
  engine.errors().guarded([&] {
    FullTensors joined;
    for (const std::size_t t : tensors) {
      if (context.table.split_of(t) == nullptr || !state.joins_slices(t)) continue;
      const TensorView whole = context.join_slices(t, source(t, 0, context.table[t].weight.size));
      if (!state.is_elsewhere(t)) joined[t] = whole;
    }
    state.visit(Access::kUpdate, [&](std::span<const StatePiece> pieces) {
      std::vector<Copy> copies;
      for (const auto& [tensor, array, begin, values] : pieces) {
        if (array != kMasterName || !tensors.contains(tensor)) continue;
        copies.push_back({values, joined.contains(tensor) ? joined[tensor]
                                                          : source(tensor, begin, values.size)});
      }
      context.backend->copy(copies);
    });
  });
  return left;
}

}  // namespace shardwise
