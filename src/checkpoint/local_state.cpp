#include "checkpoint/local_state.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "util/digest.h"
#include "util/errors.h"
#include "util/lists.h"
#include "util/text.h"

namespace shardwise {
namespace {

using Runs = std::map<std::int64_t, TensorView>;

/// Slices of one shape must not pass for each other.
std::string shape_and_slice(const TensorTable& table, const Parameter& p) {
  const SplitTensor* split = table.splits().find(p.name);
  return split != nullptr ? concat(split->split.text(), split->own_number) : shape_text(p.shape);
}

std::string layout_of(Checkpointable& engine) {
  const EngineContext& context = engine.context();
  std::uint64_t cuts = 0;
  for (const Bucket& bucket : context.table.buckets()) {
    for (const Segment& s : bucket.segments) {
      const Parameter& p = context.table[s.tensor];
      cuts = digest(
          concat(p.name, shape_and_slice(context.table, p), dtype_name(bucket.dtypes.compute), " ",
                 s.begin, " ", s.offset, " ", bucket.size),
          cuts);
    }
  }
  const DeviceMesh& mesh = context.plan.mesh;
  return concat(engine.optimizer_name(), " on rank ", mesh.dp_rank(), " of ", mesh.dp_size(),
                " in shard groups of ", mesh.shard_size, ", with buckets ", std::hex, cuts);
}

std::string signature_of(Checkpointable& engine) {
  std::uint64_t parameters = 0;
  for (const Parameter& p : engine.context().table.tensors()) {
    if (p.group == Parameter::kNoGroup) continue;
    parameters = digest(concat(p.name, shape_and_slice(engine.context().table, p),
                               dtype_name(p.weight.dtype), " ", p.group),
                        parameters);
  }
  return concat(engine.optimizer_name(), " for parameters ", std::hex, parameters);
}

/// Returns the views into `runs` that make up these elements, or nothing if any is missing.
std::optional<std::vector<TensorView>> find_elements(const Runs& runs, std::int64_t begin,
                                                     std::int64_t size) {
  std::vector<TensorView> found;
  for (const std::int64_t end = begin + size; begin < end; begin += found.back().size) {
    auto run = runs.upper_bound(begin);
    if (run == runs.begin()) return std::nullopt;
    const auto& [first, values] = *--run;
    if (first < 0 || values.dtype != DType::kFloat32 || begin >= first + values.size) return {};
    found.push_back(values.slice(begin - first, std::min(end, first + values.size) - begin));
  }
  return found;
}

void check_covers(Checkpointable& engine, const TensorStates& states) {
  const TensorTable& table = engine.context().table;
  std::vector<std::string_view> known = engine.state().array_names();
  for (const auto& [name, state] : states) {
    if (std::min({state.counts.updates, state.counts.steps, state.counts.syncs}) < 0) {
      throw InvalidInput(concat("'", name, "' has a negative step count"));
    }
    for (const auto& [array, runs] : state.arrays) {
      if (contains(known, array) || is_exchange_error(array)) continue;
      throw InvalidInput(concat("'", name, "' has the state '", array, "', but this rule keeps ",
                                join(known), "; it comes from another optimizer"));
    }
  }
  extend(known, engine.exchange_state().array_names());
  for (const std::string_view array : known) {
    for (const Segment& s : engine.state_with(array).held(array)) {
      const auto state = states.find(table[s.tensor].name);
      if (state == states.end()) continue;
      const auto runs = state->second.arrays.find(array);
      if (runs == state->second.arrays.end()) continue;
      if (find_elements(runs->second, s.begin, s.size())) continue;
      throw InvalidInput(concat("the state '", array, "' of '", state->first,
                                "' lacks fp32 elements ", s.begin, " to ", s.end));
    }
  }
}

/// Returns what this rank needs and `saved`, which has another layout, lacks.
std::string what_is_missing(Checkpointable& engine, const LocalState& saved) {
  if (saved.signature != signature_of(engine)) return "it is of another optimizer or model";
  const TensorTable& table = engine.context().table;
  const OptimizerState& state = engine.state();
  for (std::size_t tensor = 0; tensor < table.size(); ++tensor) {
    const std::string& name = table[tensor].name;
    if (saved.trained.contains(name) && !table.is_placed(tensor)) {
      return concat("it has state for '", name, "', which has been frozen here from the start");
    }
    if (saved.elsewhere.contains(name) && !state.is_elsewhere(tensor)) {
      return concat("another rank had the state of '", name, "'");
    }
  }
  for (const auto& [name, tensor] : saved.tensors) {
    for (const auto& [array, runs] : tensor.arrays) {
      const OptimizerState& holder = engine.state_with(array);
      if (!holder.is_per_replica(array) || !contains(holder.array_names(), array)) continue;
      return concat("each worker has its own '", array, "'");
    }
  }
  return error_from([&] { check_covers(engine, saved.tensors); });
}

void check_fits(Checkpointable& engine, const LocalState& saved) {
  engine.errors().require_intact();
  engine.state().grow();
  const std::string layout = layout_of(engine);
  if (saved.layout == layout) return;  // adopt_state() checks the rest.
  // A state_dict from before there were signatures fits its own layout only.
  const std::string cause =
      saved.signature.empty() ? "its parts differ" : what_is_missing(engine, saved);
  if (cause.empty()) return;
  const Plan& plan = engine.context().plan;
  const std::int64_t fixed_size = default_bucket_size(plan.mesh.dp_size());
  const std::string upgrade =
      plan.placement.device != Device::kCpu && plan.bucket_size > fixed_size
          ? concat(". If it is from before buckets grew with the model, pass bucket_size=",
                   fixed_size)
          : "";
  throw InvalidInput(concat(
      "this state has another layout, and ", cause, ". It is of ", saved.layout, ", but this is ",
      layout, ". A state_dict is one rank's part: each rank must load its own, under the same ",
      "options. save() and load() work on any number of ranks", upgrade));
}

}  // namespace

LocalState local_state(Checkpointable& engine) {
  engine.errors().require_intact();
  EngineContext& context = engine.context();
  const TensorTable& table = context.table;
  OptimizerState& state = engine.state();
  state.grow();
  LocalState local{
      layout_of(engine), {}, engine.guard().state(), state.scalars(), signature_of(engine), {}, {}};
  for (std::size_t tensor = 0; tensor < table.size(); ++tensor) {
    if (table[tensor].group == Parameter::kNoGroup) continue;
    TensorState& saved = local.tensors[table[tensor].name];
    saved.counts = state.counts(tensor);
    if (table.is_placed(tensor)) local.trained.insert(table[tensor].name);
    if (state.is_elsewhere(tensor)) local.elsewhere.insert(table[tensor].name);
    for (const OptimizerState* holder : engine.all_state()) {
      for (const std::string_view array : holder->arrays_of(tensor))
        saved.arrays[std::string(array)];
    }
  }
  // State from a disk only passes through a buffer, so it must be copied.
  const bool is_on_disk = context.plan.placement.offload == Offload::kDisk;
  const StateVisitor take = [&](std::span<const StatePiece> pieces) {
    for (const StatePiece& piece : pieces) {
      auto& arrays = local.tensors[table[piece.tensor].name].arrays;
      arrays.find(piece.array)->second[piece.begin] =
          is_on_disk ? context.backend->clone_as_state(piece.values) : piece.values;
    }
  };
  for (OptimizerState* holder : engine.all_state()) holder->visit(Access::kRead, take);
  return local;
}

void restore_local_state(Checkpointable& engine, const LocalState& saved) {
  check_fits(engine, saved);
  adopt_state(engine, saved.tensors, /*keep_masters=*/false);
  engine.state().scalars() = saved.scalars;
  engine.guard().restore(saved.guard);
}

void adopt_state(Checkpointable& engine, const TensorStates& states, bool keep_masters) {
  engine.errors().require_intact();
  EngineContext& context = engine.context();
  OptimizerState& state = engine.state();
  state.grow();
  check_covers(engine, states);

  state.forget_edits();
  state.note_load();
  const TensorState blank;
  std::vector<const TensorState*> sources;
  for (std::size_t tensor = 0; tensor < context.table.size(); ++tensor) {
    const auto found = states.find(context.table[tensor].name);
    const TensorState* source =
        sources.emplace_back(found == states.end() ? &blank : &found->second);
    state.counts(tensor) = source->counts;
    if (!context.table.is_placed(tensor)) continue;
    for (const auto& [array, runs] : source->arrays) {
      engine.state_with(array).require(tensor, array);
    }
  }
  const Access access = keep_masters ? Access::kUpdate : Access::kOverwrite;
  const StateVisitor fill = [&](std::span<const StatePiece> pieces) {
    std::vector<Copy> copies;
    for (const StatePiece& piece : pieces) {
      const auto& arrays = sources[piece.tensor]->arrays;
      const auto runs = arrays.find(piece.array);
      if (runs == arrays.end()) {
        if (!keep_masters || piece.array != kMasterName) copies.push_back({piece.values, {}});
        continue;
      }
      const auto stretches = find_elements(runs->second, piece.begin, piece.values.size).value();
      std::int64_t at = 0;
      for (const TensorView& from : stretches) {
        const TensorView to = piece.values.slice(std::exchange(at, at + from.size), from.size);
        if (from.data != to.data) copies.push_back({to, from});
      }
    }
    context.backend->copy(copies);
  };
  for (OptimizerState* holder : engine.all_state()) holder->visit(access, fill);
}

}  // namespace shardwise
