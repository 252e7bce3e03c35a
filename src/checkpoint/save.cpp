#include <algorithm>
#include <optional>
#include <tuple>

#include "checkpoint/attempt.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/format/folder.h"
#include "checkpoint/pipeline.h"
#include "checkpoint/weights.h"
#include "comm/messages.h"
#include "util/text.h"

namespace shardwise::checkpoint {
namespace {

int copies_of(EngineCore& engine, std::string_view array) {
  return engine.updater().state().is_per_group(array) ? engine.workspace().plan.mesh.groups() : 1;
}

/// The numbers that a mesh's ranks have in a checkpoint, which count over all pipeline stages.
class MeshRanks {
 public:
  /// Collective.
  explicit MeshRanks(const Workspace& space)
      : mesh_(space.plan.mesh), numbers_(gather_values(*space.world, space.everyone->rank())) {}

  [[nodiscard]] int mine() const { return numbers_[mesh_.rank]; }

  /// Of the first `groups` shard groups.
  [[nodiscard]] RankList by_slice(std::int64_t groups) const {
    return std::make_shared<const std::vector<int>>(numbers_.begin(),
                                                    numbers_.begin() + groups * mesh_.group_size);
  }

  [[nodiscard]] RankList by_part() const {
    std::vector<int> ordered(numbers_.size());
    for (int rank = 0; rank < mesh_.ranks; ++rank) ordered[mesh_.part_of(rank)] = numbers_[rank];
    return std::make_shared<const std::vector<int>>(std::move(ordered));
  }

 private:
  Mesh mesh_;
  std::vector<int> numbers_;
};

/// The engine's state, as far as it is this rank's to write.
class StateShare {
 public:
  explicit StateShare(EngineCore& engine)
      : engine_(engine), space_(engine.workspace()), state_(engine.updater().state()) {}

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
  /// By tensor. Of whole tensors, a rank knows only its own.
  [[nodiscard]] std::map<std::size_t, Stripes> stripes(std::string_view array,
                                                       const MeshRanks& ranks) const {
    const Cut cut = state_.cut_of(array);
    if (cut == Cut::kParts) return stripes_of(space_.table.buckets(), ranks.by_part());
    if (cut == Cut::kSlices) {
      const int copies = copies_of(engine_, array);
      return stripes_of(space_.table.buckets(), ranks.by_slice(copies), copies);
    }
    std::map<std::size_t, Stripes> owned;
    for (const Segment& s : state_.held(array)) owned[s.tensor] = on_one_rank(s.end, ranks.mine());
    return owned;
  }

  void describe(PartWriter& writer, std::string_view array, const MeshRanks& ranks) const {
    std::map<std::size_t, Stripes> known = stripes(array, ranks);
    for (std::size_t tensor = 0; tensor < space_.table.size(); ++tensor) {
      const Parameter& p = space_.table[tensor];
      // No rank holds any element of an empty tensor, but its arrays exist all the same.
      if ((p.weight.size > 0 && !known.contains(tensor)) || space_.is_later_copy(tensor)) continue;
      if (std::ranges::count(state_.arrays_of(tensor), array) == 0) continue;
      writer.describe(state_key(p.name, array, 0), {&ElementType::of(DType::kFloat32), p.shape,
                                                    known[tensor], copies_of(engine_, array)});
    }
  }

  [[nodiscard]] bool is_mine(const StatePiece& piece) const {
    return state_.is_first_copy(piece.array) && !space_.is_later_copy(piece.tensor);
  }

  [[nodiscard]] std::string key_of(const StatePiece& piece) const {
    const int copy = state_.is_per_group(piece.array) ? space_.plan.mesh.group() : 0;
    return state_key(space_.table[piece.tensor].name, piece.array, copy);
  }

  EngineCore& engine_;
  Workspace& space_;
  HeldState& state_;
};

Contents write_part(EngineCore& engine, const Path& path, const MeshRanks& ranks,
                    const Weights& weights, const std::vector<HostArray>& attachments) {
  const StateShare state(engine);
  PartWriter writer(*engine.workspace().backend, ranks.mine());
  for (const HostArray& array : attachments) {
    writer.add_whole(attachment_key(array.name), checked_type(array), array.shape, array.memory);
  }
  weights.add_to(writer, ranks.by_slice(1));
  state.announce(writer, ranks);
  writer.open(path);
  state.write(writer);
  return writer.finish();
}

Contents merged(const std::vector<std::string>& shares) {
  Contents whole;
  for (const std::string& text : shares) append(whole, parse_contents(text));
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
    saved.state.emplace(array, copies_of(engine, array));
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
  const MeshRanks ranks(space);

  try {
    std::string share;
    together([&] {
      if (!std::filesystem::is_directory(folder)) {
        throw InvalidInput(concat(in_quotes(folder), " does not exist here, although rank 0 has ",
                                  "made its folder; all ranks must save to one shared folder"));
      }
      share = contents_text(write_part(engine, part, ranks, *weights, attachments));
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
      if (replacement) replacement->propose(is_part ? join_stages(folder, parts) : *manifest);
    });
  } catch (const InvalidInput&) {
    // All ranks are here. After a CommunicationError, rank 0 may have gone on to commit this part.
    remove_quietly(part);
    if (replacement) replacement->withdraw();
    throw;
  }
  together([&] {
    if (replacement) replacement->commit();
    replacement.reset();
  });
}

}  // namespace

void save(EngineCore& engine, const Path& folder, const Model& model,
          const std::vector<HostArray>& attachments) {
  engine.guarded([&] { save_together(engine, folder, model, attachments); });
}

}  // namespace shardwise::checkpoint
