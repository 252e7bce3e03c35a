#include <algorithm>
#include <optional>

#include "checkpoint/background.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/fit.h"
#include "comm/messages.h"
#include "util/lists.h"

namespace shardwise::checkpoint {
namespace {

/// Makes the manifest read as if the engine's rule had saved the `attached` state.
void migrate(Manifest& manifest, Checkpointable& engine, const AttachedStates& attached) {
  manifest.optimizer = engine.optimizer_name();
  if (manifest.groups.size() == engine.groups().size()) manifest.groups = engine.groups();
  for (SavedTensor& tensor : manifest.tensors) {
    const auto found = attached.find(tensor.name);
    if (found == attached.end()) continue;
    tensor.counts = {.updates = found->second.updates, .steps = found->second.updates};
    for (const auto& [array, key] : found->second.keys) tensor.state[array] = 1;
  }
}

/// Restores this rank's weights and state from a checkpoint that fits the engine.
class Restorer {
 public:
  Restorer(Checkpointable& engine, Reader& reader, const Model& model, AttachedStates attached)
      : engine_(engine),
        context_(engine.context()),
        state_(engine.state()),
        reader_(reader),
        model_(model),
        attached_(std::move(attached)),
        records_(require_fit(reader, engine, Weights(context_, model))) {}

  void verify() {
    Weights(context_, model_).verify(reader_);
    for (const OptimizerState* state : engine_.all_state()) verify(*state);
  }

  void restore() {
    const Manifest& manifest = reader_.manifest();
    context_.shards.forget_failure();
    engine_.groups() = manifest.groups;
    engine_.restart(
        mapped(records_, [](const SavedTensor* t) { return t != nullptr && t->placed; }));
    engine_.guard().restore(manifest.guard);
    state_.scalars() = manifest.scalars;
    for (std::size_t tensor = 0; tensor < records_.size(); ++tensor) {
      if (records_[tensor] == nullptr) continue;
      state_.counts(tensor) = records_[tensor]->counts;
      for (const auto& [array, copies] : records_[tensor]->state) {
        engine_.state_with(array).require(tensor, array);
      }
    }

    Weights(context_, model_).read(reader_);  // The restart may have moved shards.
    for (OptimizerState* state : engine_.all_state()) {
      state->visit(Access::kOverwrite, [&](std::span<const StatePiece> pieces) {
        for (const StatePiece& piece : pieces) fill(piece);
      });
    }
  }

 private:
  [[nodiscard]] const SplitTensor* split_of(std::size_t tensor) const {
    return state_.joins_slices(tensor) ? nullptr : context_.table.split_of(tensor);
  }

  /// Returns the saved arrays whose mean this rank gets. With none, it gets zeros.
  [[nodiscard]] std::vector<std::string> sources(std::size_t tensor, std::string_view array) const {
    const SavedTensor* saved = records_[tensor];
    if (saved == nullptr || !saved->state.contains(array)) return {};
    if (const auto found = attached_.find(saved->name); found != attached_.end()) {
      const auto key = found->second.keys.find(array);
      if (key != found->second.keys.end()) return {key->second};
    }
    const int copies = saved->state.find(array)->second;
    const DeviceMesh& mesh = context_.plan.mesh;
    if (engine_.state_with(array).is_per_replica(array) && copies == mesh.replicate_size) {
      return {state_key(saved->name, array, mesh.replicate_rank())};
    }
    std::vector<std::string> keys;
    keys.reserve(copies);
    for (int copy = 0; copy < copies; ++copy) keys.push_back(state_key(saved->name, array, copy));
    return keys;
  }

  void verify(const OptimizerState& state) {
    for (const std::string_view array : state.array_names()) {
      for (const Segment& s : state.held(array)) verify(s.tensor, array, {s.begin, s.size()});
      // Unplaced tensors are checked in full, since placing them would already change the engine.
      for (const std::size_t tensor : where(context_.table.placed(), std::logical_not())) {
        const bool is_whole = split_of(tensor) == nullptr;
        verify(
            tensor, array,
            {0, is_whole ? context_.table.whole_size(tensor) : context_.table[tensor].weight.size});
      }
    }
  }

  void verify(std::size_t tensor, std::string_view array, Range elements) {
    for (const std::string& key : sources(tensor, array)) {
      reader_.verify(key, elements, split_of(tensor));
    }
  }

  void fill(const StatePiece& piece) {
    const std::vector<std::string> keys = sources(piece.tensor, piece.array);
    if (keys.empty()) return context_.backend->zero(piece.values);
    if (keys.size() > 1) return fill_with_mean(piece, keys);
    reader_.read(keys.front(), piece.begin, piece.values, context_.backend.get(),
                 split_of(piece.tensor));
  }

  void fill_with_mean(const StatePiece& piece, const std::vector<std::string>& keys) {
    constexpr std::int64_t kWindow = 1 << 21;
    for (std::int64_t at = 0; at < piece.values.size; at += kWindow) {
      const std::int64_t count = std::min(kWindow, piece.values.size - at);
      std::vector<float> values(count);
      std::vector<double> sums(count);
      for (const std::string& key : keys) {
        reader_.read(key, piece.begin + at, TensorView::of(values), nullptr,
                     split_of(piece.tensor));
        std::ranges::transform(sums, values, sums.begin(), std::plus());
      }
      const auto mean = [&](double sum) { return static_cast<float>(sum / keys.size()); };
      std::ranges::transform(sums, values.begin(), mean);
      context_.backend->copy_one(piece.values.slice(at, count), TensorView::of(values));
    }
  }

  Checkpointable& engine_;
  EngineContext& context_;
  OptimizerState& state_;
  Reader& reader_;
  const Model& model_;
  AttachedStates attached_;
  std::vector<const SavedTensor*> records_;
};

void load_on_all_ranks(Checkpointable& engine, const Path& folder, const Model& model,
                       const FrontendLoad& frontend) {
  EngineContext& context = engine.context();
  Communicator& world = *context.world;
  // A step that failed may have left weights on their way, which must not land on the loaded ones.
  context.pending_weights.wait_for_all();
  BackgroundSave::rendezvous_after(context, folder, {.call = Call::kLoad});

  // One rank reads the manifest, so that all load the same save.
  std::optional<Reader> reader;
  try_on_all_ranks<std::exception>(world, [&] {
    if (world.rank() == 0) reader.emplace(folder);
  });
  std::string text = broadcast_text(world, reader ? reader->manifest_text() : "", 0);

  std::optional<Restorer> restorer;
  Model saved = model;
  std::string error = error_from<std::exception>([&] {
    if (!reader) reader.emplace(folder, std::move(text));
    const auto& not_saved = reader->manifest().left_out;
    saved.left_out.insert(not_saved.begin(), not_saved.end());
    if (frontend.attached) migrate(reader->manifest_to_migrate(), engine, *frontend.attached);
    restorer.emplace(engine, *reader, saved, frontend.attached.value_or(AttachedStates())).verify();
    reader->verify_headers(world.rank(), world.size());
  });
  if (error.empty()) error = frontend.check(*reader);
  raise_on_all_ranks(world, error);

  require_nothing_left(*reader, Weights(context, saved), *context.pp_group, world);

  error = error_from<std::exception>([&] { restorer->restore(); });
  if (error.empty()) error = frontend.restore(*reader);
  if (!error.empty()) error = "loading failed after the checkpoint was verified: " + error;
  context.coordinator.rendezvous({.call = Call::kLoad, .fatal = !error.empty()}, error);
  engine.state().after_load();
  context.shards.require_intact();
  // The next step's report is to count its own traffic only.
  *context.traffic = {};
}

}  // namespace

void load(Checkpointable& engine, const Path& folder, const Model& model,
          const FrontendLoad& frontend) {
  engine.errors().recovering([&] { load_on_all_ranks(engine, folder, model, frontend); });
}

}  // namespace shardwise::checkpoint
