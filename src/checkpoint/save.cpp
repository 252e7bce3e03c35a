#include <algorithm>
#include <optional>
#include <tuple>

#include "checkpoint/attempt.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/folder.h"
#include "checkpoint/stages.h"
#include "checkpoint/weights.h"
#include "comm/messages.h"
#include "util/text.h"

namespace shardwise::checkpoint {
namespace {

/// The engine's state, as far as it is this rank's to write.
class StateShare {
 public:
  explicit StateShare(EngineCore& engine)
      : space_(engine.workspace()), state_(engine.updater().state()) {}

  [[nodiscard]] int copies_of(std::string_view array) const {
    return state_.is_per_group(array) ? space_.plan.mesh.groups() : 1;
  }

  void announce(PartWriter& writer) const {
    const auto announce = [&](std::size_t tensor, std::string_view array, Range elements) {
      if (!state_.is_first_copy(array) || space_.is_later_copy(tensor)) return;
      writer.announce(key_of(tensor, array), ElementType::of(DType::kFloat32),
                      space_.table[tensor].shape, elements);
    };
    // No rank holds any element of an empty tensor, but its arrays exist all the same.
    for (std::size_t tensor = 0; tensor < space_.table.size(); ++tensor) {
      if (space_.table[tensor].weight.size > 0) continue;
      for (const std::string_view array : state_.arrays_of(tensor)) announce(tensor, array, {});
    }
    for (const std::string_view array : state_.array_names()) {
      for (const Segment& s : state_.held(array)) {
        if (std::ranges::count(state_.arrays_of(s.tensor), array) == 0) continue;
        announce(s.tensor, array, {s.begin, s.size()});
      }
    }
  }

  void write(PartWriter& writer) const {
    const auto is_mine = [&](std::string_view array) { return state_.is_first_copy(array); };
    if (std::ranges::none_of(state_.array_names(), is_mine)) return;
    state_.visit(Access::kRead, [&](std::span<const StatePiece> pieces) {
      for (const StatePiece& piece : pieces) {
        if (!is_mine(piece.array) || space_.is_later_copy(piece.tensor)) continue;
        writer.write(key_of(piece.tensor, piece.array), piece.begin, piece.values);
      }
    });
  }

 private:
  [[nodiscard]] std::string key_of(std::size_t tensor, std::string_view array) const {
    const int copy = state_.is_per_group(array) ? space_.plan.mesh.group() : 0;
    return state_key(space_.table[tensor].name, array, copy);
  }

  Workspace& space_;
  HeldState& state_;
};

Contents write_part(EngineCore& engine, const Path& path, const Weights& weights,
                    const std::vector<HostArray>& attachments) {
  const StateShare state(engine);
  PartWriter writer(*engine.workspace().backend, engine.workspace().plan.mesh.group_size);
  weights.announce(writer);
  state.announce(writer);
  for (const HostArray& array : attachments) {
    writer.announce(attachment_key(array.name), checked_type(array), array.shape,
                    {0, element_count(array.shape)});
  }
  writer.open(path);
  weights.write(writer);
  state.write(writer);
  for (const HostArray& a : attachments) writer.write(attachment_key(a.name), 0, a.memory);
  return writer.finish();
}

Contents merged(const std::vector<std::string>& shares) {
  Contents whole;
  for (const std::string& text : shares) append(whole, parse_contents(text));
  for (auto& [key, array] : whole.arrays) {
    std::ranges::sort(array.pieces, {}, [](const Piece& piece) { return piece.elements.begin; });
  }
  return whole;
}

SavedTensor describe(EngineCore& engine, const Model& model, const Weights::Weight& weight) {
  SavedTensor saved;
  saved.name = weight.array.name;
  const auto names = model.exported_as.find(saved.name);
  saved.exported_as = names == model.exported_as.end() ? std::vector{saved.name} : names->second;
  if (!weight.tensor) return saved;

  HeldState& state = engine.updater().state();
  saved.group = weight.group;
  saved.placed = engine.workspace().table.is_placed(*weight.tensor);
  saved.clock = state.clock(*weight.tensor);
  for (const std::string_view array : state.arrays_of(*weight.tensor)) {
    saved.state.emplace(array, StateShare(engine).copies_of(array));
  }
  return saved;
}

Manifest describe(EngineCore& engine, const Model& model, const Weights& weights,
                  Contents contents) {
  const Plan& plan = engine.workspace().plan;
  std::vector<SavedTensor> tensors;
  for (const auto& weight : weights.all()) {
    if (!weight.is_copy) tensors.push_back(describe(engine, model, weight));
  }
  return {
      .written_by = "shardwise " SHARDWISE_VERSION,
      .ranks = engine.workspace().everyone->size(),
      .stage = plan.stage,
      .optimizer = engine.updater().name(),
      .groups = engine.groups(),
      .guard = engine.guard().state(),
      .scalars = engine.updater().state().scalars(),
      .tensors = std::move(tensors),
      .contents = std::move(contents),
  };
}

void save_together(EngineCore& engine, const Path& folder, const Model& model,
                   const std::vector<HostArray>& attachments) {
  const Workspace& space = engine.workspace();
  Communicator& everyone = *space.everyone;
  const auto together = [&](const auto& work) { raise_together(everyone, attempt(work)); };

  std::optional<Weights> weights;
  engine.meet({.call = Call::kSave}, attempt([&] {
                weights.emplace(engine.workspace(), model);
                for (const HostArray& array : attachments) checked_type(array);
                // Settings that a step would refuse would be refused by a load too.
                std::ignore = engine.updater().check(engine.groups());
              }));

  std::optional<Replacement> replacement;  // Rank 0's.
  together([&] {
    if (everyone.rank() == 0) replacement.emplace(folder);
  });
  const std::int64_t generation =
      gather_values(everyone, replacement ? replacement->generation() : 0).front();
  const Path part = folder / part_name(generation, everyone.rank());

  try {
    std::string share;
    together([&] {
      if (!std::filesystem::is_directory(folder)) {
        throw InvalidInput(concat(in_quotes(folder), " does not exist here, although rank 0 has ",
                                  "made its folder; all ranks must save to one shared folder"));
      }
      share = contents_text(write_part(engine, part, *weights, attachments));
    });
    const std::vector<std::string> shares = gather_texts_on_first(*space.world, share);
    std::optional<Manifest> manifest;  // Of each stage, on its first rank.
    together([&] {
      if (!shares.empty()) manifest = describe(engine, model, *weights, merged(shares));
    });
    const bool is_part = manifest && space.is_pipelined();
    const auto parts =
        gather_texts_on_first(*space.pipeline, is_part ? manifest_text(*manifest) : "");
    together([&] {
      if (replacement) replacement->propose(is_part ? join_stages(parts) : *manifest);
    });
  } catch (const InvalidInput&) {
    // All ranks are here. After a CommunicationError, rank 0 may have gone on to commit this part.
    remove_quietly(part);
    if (replacement) replacement->withdraw();
    throw;
  }
  together([&] {
    if (replacement) replacement->commit();
  });
}

}  // namespace

void save(EngineCore& engine, const Path& folder, const Model& model,
          const std::vector<HostArray>& attachments) {
  engine.guarded([&] { save_together(engine, folder, model, attachments); });
}

}  // namespace shardwise::checkpoint
