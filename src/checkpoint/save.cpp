#include <algorithm>
#include <optional>

#include "checkpoint/background.h"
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
  const bool is_per_replica = engine.state_with(array).is_per_replica(array);
  return is_per_replica ? engine.context().plan.mesh.replicate_size : 1;
}

/// Writes the optimizer state that this rank is responsible for.
class StateShare {
 public:
  StateShare(Checkpointable& engine, OptimizerState& state)
      : engine_(engine), context_(engine.context()), state_(state) {}

  void announce(PartWriter& writer, const Ranks& ranks) const {
    for (const std::string_view array : state_.array_names()) describe(writer, array, ranks);
    for (const StatePiece& piece : state_.pieces()) {
      if (is_mine(piece)) writer.announce(key_of(piece), {begin_of(piece), piece.values.size});
    }
  }

  void write(PartWriter& writer) const {
    const auto is_written = [&](const StatePiece& piece) { return is_mine(piece); };
    if (std::ranges::none_of(state_.pieces(), is_written)) return;
    state_.visit(Access::kRead, [&](std::span<const StatePiece> pieces) {
      for (const StatePiece& piece : pieces) {
        if (is_mine(piece)) writer.write(key_of(piece), begin_of(piece), piece.values);
      }
    });
  }

 private:
  /// Of full tensors, a rank knows only its own stripes.
  [[nodiscard]] Ranks::ByTensor stripes(std::string_view array, const Ranks& ranks) const {
    const std::span<const Bucket> buckets = context_.table.buckets();
    const Cut cut = state_.cut_of(array);
    if (cut == Cut::kSubshards) return ranks.by_subshard(buckets);
    if (cut == Cut::kShards) return ranks.by_shard(buckets, copies_of(engine_, array));
    Ranks::ByTensor owned;
    for (const Segment& s : state_.held(array)) owned[s.tensor] = on_one_rank(s.end, ranks.mine());
    return owned;
  }

  void describe(PartWriter& writer, std::string_view array, const Ranks& ranks) const {
    const TensorTable& table = context_.table;
    Ranks::ByTensor known = stripes(array, ranks);
    for (std::size_t tensor = 0; tensor < table.size(); ++tensor) {
      // No rank holds any element of an empty tensor, but its arrays exist all the same.
      if (table.whole_size(tensor) > 0 && !known.contains(tensor)) continue;
      if (!is_mine({tensor, array, 0, {}}) || !contains(state_.arrays_of(tensor), array)) continue;
      writer.describe(state_key(table[tensor].name, array, 0),
                      array_of(ElementType::of(DType::kFloat32), table.whole_shape(tensor),
                               split_of(tensor), known[tensor], copies_of(engine_, array)));
    }
  }

  [[nodiscard]] bool is_mine(const StatePiece& piece) const {
    return state_.is_first_copy(piece.tensor, piece.array) &&
           !context_.is_tied_duplicate(piece.tensor);
  }

  [[nodiscard]] const SplitTensor* split_of(std::size_t tensor) const {
    return state_.joins_slices(tensor) ? nullptr : context_.table.split_of(tensor);
  }

  [[nodiscard]] std::int64_t begin_of(const StatePiece& piece) const {
    return start_of(split_of(piece.tensor)) + piece.begin;
  }

  [[nodiscard]] std::string key_of(const StatePiece& piece) const {
    const int copy = state_.is_per_replica(piece.array) ? context_.plan.mesh.replicate_rank() : 0;
    return state_key(context_.table[piece.tensor].name, piece.array, copy);
  }

  Checkpointable& engine_;
  EngineContext& context_;
  OptimizerState& state_;
};

void write_part(Checkpointable& engine, PartWriter& writer, const Path& path, Writing writing,
                const Ranks& ranks, const Weights& weights,
                const std::vector<FrontendArray>& attachments) {
  auto shares = mapped(engine.state().members(),
                       [&](OptimizerState* state) { return StateShare(engine, *state); });
  shares.emplace_back(engine, engine.exchange_state());
  for (const FrontendArray& array : attachments) {
    writer.add_full(attachment_key(array.name), checked_type(array), array.shape, array.memory);
  }
  weights.add_to(writer, ranks);
  for (const StateShare& share : shares) share.announce(writer, ranks);
  writer.open(path, writing);
  for (const StateShare& share : shares) share.write(writer);
  writer.release();
  // The attachments may be a custom optimizer's state, which writing them has read from the disk.
  engine.state().evict();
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
  for (const OptimizerState* holder : engine.all_state()) {
    for (const std::string_view array : holder->arrays_of(*weight.tensor)) {
      saved.state.emplace(array, copies_of(engine, array));
    }
  }
  return saved;
}

/// Leaves the contents empty, since they are known only once the parts are written.
Manifest describe(Checkpointable& engine, const Model& model, const Weights& weights) {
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
      .contents = {},
  };
}

/// Every save has these two halves. The first takes all that it needs from the engine, so that the
/// second can run beside training.
class Save {
 public:
  /// Collective.
  Save(Checkpointable& engine, Path folder, const Model& model,
       const std::vector<FrontendArray>& attachments, Writing writing)
      : folder_(std::move(folder)), is_pipelined_(engine.context().is_pipelined()) {
    EngineContext& context = engine.context();
    Communicator& world = *context.world;
    const Weights weights = agree(engine, model, attachments, writing);

    try_on_all_ranks<std::exception>(world, [&] {
      // The program may change its working directory while the files are written.
      if (writing == Writing::kFromCopy) folder_ = std::filesystem::absolute(folder_);
      if (world.rank() == 0) replacement_.emplace(folder_);
    });
    const std::int64_t generation =
        gather_values(world, replacement_ ? replacement_->generation() : 0).front();
    part_ = folder_ / part_name(generation, world.rank());
    const Ranks ranks(context);

    on_all_ranks_or_undo(world, [&] {
      if (!std::filesystem::is_directory(folder_)) {
        throw InvalidInput(concat(in_quotes(folder_), " does not exist here, although rank 0 has ",
                                  "made its folder; all ranks must save to one shared folder"));
      }
      PartWriter& writer = writer_.emplace(*context.backend, ranks.mine());
      write_part(engine, writer, part_, writing, ranks, weights, attachments);
      if (context.dp_group->rank() == 0) manifest_ = describe(engine, model, weights);
    });
  }

  [[nodiscard]] const Path& folder() const { return folder_; }

  /// Collective, on `groups` alone.
  void finish(const SaveGroups& groups) {
    Communicator& world = *groups.world;
    std::string share;
    on_all_ranks_or_undo(world, [&] { share = contents_text(writer_.value().finish()); });
    const std::vector<std::string> shares = gather_texts_on_first(*groups.dp_group, share);
    on_all_ranks_or_undo(world, [&] {
      if (manifest_) manifest_->contents = merged(shares);
    });
    const bool must_join = manifest_ && is_pipelined_;
    const auto texts =
        gather_texts_on_first(*groups.pp_group, must_join ? manifest_text(*manifest_) : "");
    on_all_ranks_or_undo(world, [&] {
      if (!replacement_) return;
      replacement_->propose(must_join ? join_pp_stages(folder_, texts) : manifest_.value());
    });
    try_on_all_ranks<std::exception>(world, [&] {
      if (replacement_) replacement_->commit();
      replacement_.reset();
    });
  }

 private:
  /// Collective. Returns the weights to save, once all ranks have come for the same save.
  [[nodiscard]] Weights agree(Checkpointable& engine, const Model& model,
                              const std::vector<FrontendArray>& attachments,
                              Writing writing) const {
    EngineContext& context = engine.context();
    std::optional<Weights> weights;
    const std::string error = error_from<std::exception>([&] {
      weights.emplace(context, model);
      for (const FrontendArray& array : attachments) checked_type(array);
      // Settings that a step would refuse would be refused by a load too.
      engine.check(engine.groups());
    });
    const ControlMessage message{.call = Call::kSave,
                                 .settings = digest(join(model.left_out)),
                                 .shared_settings = static_cast<std::uint64_t>(writing)};
    const ControlExchange all = BackgroundSave::rendezvous_after(context, folder_, message, error);
    if (!all.all_equal(&ControlMessage::settings, context.plan.mesh.pp_size)) {
      throw InvalidInput("the ranks differ in `frozen`, or in which of their weights are frozen");
    }
    if (!all.all_equal(&ControlMessage::shared_settings)) {
      throw InvalidInput("the ranks differ in `wait`; pass the same to save() on every rank");
    }
    return std::move(weights).value();
  }

  void on_all_ranks_or_undo(Communicator& world, const std::function<void()>& work) {
    try {
      try_on_all_ranks<std::exception>(world, work);
    } catch (const InvalidInput&) {
      // All ranks are here. After a CommunicationError, rank 0 may have gone on to commit this
      // part.
      writer_.reset();
      remove_quietly(part_);
      if (replacement_) replacement_->withdraw();
      throw;
    }
  }

  Path folder_;
  bool is_pipelined_;
  /// Only rank 0 has one.
  std::optional<Replacement> replacement_;
  Path part_;
  std::optional<PartWriter> writer_;
  /// Each pipeline stage's first rank has one.
  std::optional<Manifest> manifest_;
};

}  // namespace

void save(Checkpointable& engine, const Path& folder, const Model& model,
          const std::vector<FrontendArray>& attachments) {
  const EngineContext& context = engine.context();
  engine.errors().guarded([&] {
    Save(engine, folder, model, attachments, Writing::kAtOnce)
        .finish({context.world, context.dp_group, context.pp_group});
  });
}

std::shared_ptr<BackgroundSave> start_save(Checkpointable& engine, const Path& folder,
                                           const Model& model,
                                           const std::vector<FrontendArray>& attachments,
                                           BackgroundGroups& groups) {
  return engine.errors().guarded([&] {
    const auto begun =
        std::make_shared<Save>(engine, folder, model, attachments, Writing::kFromCopy);
    const auto rest = [begun, own = groups.connected(engine.context())] {
      try {
        begun->finish(*own);
      } catch (const InvalidInput&) {
        throw;
      } catch (const std::exception&) {
        // The ranks are out of step on these connections.
        *own = {};
        throw;
      }
    };
    return BackgroundSave::start(engine.context(), begun->folder(), rest);
  });
}

}  // namespace shardwise::checkpoint
