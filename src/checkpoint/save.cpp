#include <algorithm>
#include <optional>

#include "checkpoint/checkpoint.h"
#include "checkpoint/format/folder.h"
#include "checkpoint/pipeline.h"
#include "checkpoint/weights.h"
#include "comm/messages.h"
#include "util/digest.h"
#include "util/lists.h"
#include "util/text.h"

namespace shardwise::checkpoint {
namespace {

int copies_of(Checkpointable& engine, std::string_view array) {
  return engine.state().is_per_replica(array) ? engine.context().plan.mesh.replicate_size : 1;
}

/// A checkpoint numbers the ranks over all pipeline stages. This lists them by those numbers.
class MeshRanks {
 public:
  /// Collective.
  MeshRanks(const DeviceMesh& mesh, Communicator& dp_group)
      : mesh_(mesh), numbers_(gather_values(dp_group, mesh.world_rank)) {}

  [[nodiscard]] int mine() const { return numbers_[mesh_.dp_rank()]; }

  /// Returns the ranks of the first `count` shard groups.
  [[nodiscard]] RankList by_shard(std::int64_t count) const {
    return std::make_shared<const std::vector<int>>(numbers_.begin(),
                                                    numbers_.begin() + count * mesh_.shard_size);
  }

  [[nodiscard]] RankList by_subshard() const {
    std::vector<int> ordered(numbers_.size());
    for (int i = 0; i < mesh_.dp_size(); ++i) ordered[mesh_.subshard_of(i)] = numbers_[i];
    return std::make_shared<const std::vector<int>>(std::move(ordered));
  }

 private:
  DeviceMesh mesh_;
  std::vector<int> numbers_;
};

/// Writes the optimizer state that this rank is responsible for.
class StateShare {
 public:
  StateShare(Checkpointable& engine, OptimizerState& state)
      : engine_(engine), context_(engine.context()), state_(state) {}

  void announce(PartWriter& writer, const MeshRanks& ranks) const {
    for (const std::string_view array : state_.array_names()) {
      if (state_.is_first_copy(array)) describe(writer, array, ranks);
    }
    for (const StatePiece& piece : state_.pieces()) {
      if (is_mine(piece)) writer.announce(key_of(piece), {piece.begin, piece.values.size});
    }
  }

  void write(PartWriter& writer) const {
    const auto is_first = [&](std::string_view array) { return state_.is_first_copy(array); };
    if (std::ranges::none_of(state_.array_names(), is_first)) return;
    state_.visit(Access::kRead, [&](std::span<const StatePiece> pieces) {
      for (const StatePiece& piece : pieces) {
        if (is_mine(piece)) writer.write(key_of(piece), piece.begin, piece.values);
      }
    });
  }

 private:
  /// Returns the stripes by tensor. Of full tensors, a rank knows only its own.
  [[nodiscard]] std::map<std::size_t, Stripes> stripes(std::string_view array,
                                                       const MeshRanks& ranks) const {
    const Cut cut = state_.cut_of(array);
    if (cut == Cut::kSubshards) return stripes_of(context_.table.buckets(), ranks.by_subshard());
    if (cut == Cut::kShards) {
      const int copies = copies_of(engine_, array);
      return stripes_of(context_.table.buckets(), ranks.by_shard(copies), copies);
    }
    std::map<std::size_t, Stripes> owned;
    for (const Segment& s : state_.held(array)) owned[s.tensor] = on_one_rank(s.end, ranks.mine());
    return owned;
  }

  void describe(PartWriter& writer, std::string_view array, const MeshRanks& ranks) const {
    std::map<std::size_t, Stripes> known = stripes(array, ranks);
    for (std::size_t tensor = 0; tensor < context_.table.size(); ++tensor) {
      const Parameter& p = context_.table[tensor];
      // No rank holds any element of an empty tensor, but its arrays exist all the same.
      if (p.weight.size > 0 && !known.contains(tensor)) continue;
      if (context_.is_tied_duplicate(tensor) || !contains(state_.arrays_of(tensor), array))
        continue;
      writer.describe(state_key(p.name, array, 0), {&ElementType::of(DType::kFloat32), p.shape,
                                                    known[tensor], copies_of(engine_, array)});
    }
  }

  [[nodiscard]] bool is_mine(const StatePiece& piece) const {
    return state_.is_first_copy(piece.array) && !context_.is_tied_duplicate(piece.tensor);
  }

  [[nodiscard]] std::string key_of(const StatePiece& piece) const {
    const int copy = state_.is_per_replica(piece.array) ? context_.plan.mesh.replicate_rank() : 0;
    return state_key(context_.table[piece.tensor].name, piece.array, copy);
  }

  Checkpointable& engine_;
  EngineContext& context_;
  OptimizerState& state_;
};

Contents write_part(Checkpointable& engine, const Path& path, const MeshRanks& ranks,
                    const Weights& weights, const std::vector<FrontendArray>& attachments) {
  const auto shares = mapped(engine.state().members(),
                             [&](OptimizerState* state) { return StateShare(engine, *state); });
  PartWriter writer(*engine.context().backend, ranks.mine());
  for (const FrontendArray& array : attachments) {
    writer.add_full(attachment_key(array.name), checked_type(array), array.shape, array.memory);
  }
  weights.add_to(writer, ranks.by_shard(1));
  for (const StateShare& share : shares) share.announce(writer, ranks);
  writer.open(path);
  for (const StateShare& share : shares) share.write(writer);
  return writer.finish();
}

Contents merged(const std::vector<std::string>& shares) {
  Contents all;
  for (const std::string& text : shares) append(all, parse_contents(text));
  return all;
}

SavedTensor describe(Checkpointable& engine, const Model& model, const Weights::Weight& weight) {
  SavedTensor saved;
  saved.name = weight.array.name;
  const auto names = model.exported_as.find(saved.name);
  saved.exported_as = names == model.exported_as.end() ? std::vector{saved.name} : names->second;
  if (!weight.tensor) return saved;

  OptimizerState& state = engine.state();
  saved.group = weight.group;
  saved.placed = engine.context().table.is_placed(*weight.tensor);
  saved.counts = state.counts(*weight.tensor);
  for (const std::string_view array : state.arrays_of(*weight.tensor)) {
    saved.state.emplace(array, copies_of(engine, array));
  }
  return saved;
}

Manifest describe(Checkpointable& engine, const Model& model, const Weights& weights,
                  Contents contents) {
  const Plan& plan = engine.context().plan;
  std::vector<SavedTensor> tensors;
  for (const auto& weight : weights.all()) {
    if (!weight.is_copy) tensors.push_back(describe(engine, model, weight));
  }
  return {
      .written_by = "shardwise " SHARDWISE_VERSION,
      .ranks = engine.context().world->size(),
      .stage = plan.stage,
      .optimizer = engine.optimizer_name(),
      .groups = engine.groups(),
      .guard = engine.guard().state(),
      .scalars = engine.state().scalars(),
      .tensors = std::move(tensors),
      .left_out = model.left_out,
      .contents = std::move(contents),
  };
}

void save_on_all_ranks(Checkpointable& engine, const Path& folder, const Model& model,
                       const std::vector<FrontendArray>& attachments) {
  EngineContext& context = engine.context();
  Communicator& world = *context.world;
  const auto on_all_ranks = [&](const auto& work) {
    try_on_all_ranks<std::exception>(world, work);
  };

  std::optional<Weights> weights;
  const std::string error = error_from<std::exception>([&] {
    weights.emplace(context, model);
    for (const FrontendArray& array : attachments) checked_type(array);
    // Settings that a step would refuse would be refused by a load too.
    engine.check(engine.groups());
  });
  const ControlExchange all = context.coordinator.rendezvous(
      {.call = Call::kSave, .settings = digest(join(model.left_out))}, error);
  if (!all.all_equal(&ControlMessage::settings, context.plan.mesh.pp_size)) {
    throw InvalidInput("the ranks differ in `frozen`, or in which of their weights are frozen");
  }

  std::optional<Replacement> replacement;  // Only rank 0 has one.
  on_all_ranks([&] {
    if (world.rank() == 0) replacement.emplace(folder);
  });
  const std::int64_t generation =
      gather_values(world, replacement ? replacement->generation() : 0).front();
  const Path part = folder / part_name(generation, world.rank());
  const MeshRanks ranks(context.plan.mesh, *context.dp_group);

  try {
    std::string share;
    on_all_ranks([&] {
      if (!std::filesystem::is_directory(folder)) {
        throw InvalidInput(concat(in_quotes(folder), " does not exist here, although rank 0 has ",
                                  "made its folder; all ranks must save to one shared folder"));
      }
      share = contents_text(write_part(engine, part, ranks, *weights, attachments));
    });
    const std::vector<std::string> shares = gather_texts_on_first(*context.dp_group, share);
    std::optional<Manifest> manifest;  // Each pipeline stage's first rank makes one.
    on_all_ranks([&] {
      if (!shares.empty()) manifest = describe(engine, model, *weights, merged(shares));
    });
    const bool must_join = manifest && context.is_pipelined();
    const auto texts =
        gather_texts_on_first(*context.pp_group, must_join ? manifest_text(*manifest) : "");
    on_all_ranks([&] {
      if (replacement) replacement->propose(must_join ? join_pp_stages(folder, texts) : *manifest);
    });
  } catch (const InvalidInput&) {
    // All ranks are here. After a CommunicationError, rank 0 may have gone on to commit this part.
    remove_quietly(part);
    if (replacement) replacement->withdraw();
    throw;
  }
  on_all_ranks([&] {
    if (replacement) replacement->commit();
    replacement.reset();
  });
}

}  // namespace

void save(Checkpointable& engine, const Path& folder, const Model& model,
          const std::vector<FrontendArray>& attachments) {
  engine.errors().guarded([&] { save_on_all_ranks(engine, folder, model, attachments); });
}

}  // namespace shardwise::checkpoint
