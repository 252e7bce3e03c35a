#include "checkpoint/fit.h"

#include <algorithm>
#include <set>

#include "comm/messages.h"
#include "util/text.h"

namespace shardwise::checkpoint {
namespace {

template <class... Why>
[[noreturn]] void refuse(const Reader& reader, std::string_view other, const Why&... why) {
  throw InvalidInput(concat("the checkpoint at ", in_quotes(reader.folder()), " is of another ",
                            other, ": ", why...));
}

std::string group_text(int group) {
  return group == Parameter::kNoGroup ? "no group" : concat("group ", group);
}

/// In the order of `weights`.
std::vector<const SavedTensor*> require_same_model(const Reader& reader, const Weights& weights) {
  std::map<std::string_view, const SavedTensor*> left;
  for (const SavedTensor& saved : reader.manifest().tensors) left[saved.name] = &saved;

  std::vector<const SavedTensor*> records;
  for (const Weights::Weight& weight : weights.all()) {
    const FrontendArray& ours = weight.array;
    const auto found = left.extract(ours.name);
    if (!found) refuse(reader, "model", "it has no '", ours.name, "'");
    const Array& theirs = reader.array(weight_key(ours.name));
    if (theirs.type->name != ours.dtype || theirs.shape != ours.shape) {
      refuse(reader, "model", "its '", ours.name, "' is ", theirs.type->name, " ",
             shape_text(theirs.shape), ", but this model's is ", ours.dtype, " ",
             shape_text(ours.shape));
    }
    records.push_back(found.mapped());
  }
  return records;
}

}  // namespace

void require_nothing_left(const Reader& reader, const EngineContext& context,
                          const Weights& weights) {
  std::set<std::string_view> ours;
  for (const Weights::Weight& weight : weights.all()) ours.insert(weight.array.name);
  const std::vector<SavedTensor>& saved = reader.manifest().tensors;
  std::vector<bool> taken(saved.size());
  for (std::size_t i = 0; i < saved.size(); ++i) taken[i] = ours.contains(saved[i].name);
  taken = any_of_ranks(*context.pp_group, taken);

  raise_on_all_ranks(*context.world, invalid_input_from([&] {
    const auto left = std::find(taken.begin(), taken.end(), false);
    if (left == taken.end()) return;
    refuse(reader, "model", "it has '", saved[left - taken.begin()].name,
           "', but this model does not");
  }));
}

std::vector<const SavedTensor*> require_fit(const Reader& reader, Checkpointable& engine,
                                            const Weights& weights) {
  const Manifest& manifest = reader.manifest();
  if (manifest.optimizer != engine.optimizer_name()) {
    refuse(reader, "optimizer", "it was saved by ", manifest.optimizer, ", but this is ",
           engine.optimizer_name());
  }

  const std::vector<const SavedTensor*> records = require_same_model(reader, weights);
  const std::vector<std::string_view> known = engine.state().array_names();
  std::vector<const SavedTensor*> by_tensor(engine.context().table.size());
  for (std::size_t i = 0; i < records.size(); ++i) {
    const Weights::Weight& weight = weights.all()[i];
    const SavedTensor& saved = *records[i];
    if (saved.group != weight.group) {
      refuse(reader, "optimizer", "its '", saved.name, "' is in ", group_text(saved.group),
             ", but here it is in ", group_text(weight.group), ". Make the same groups first");
    }
    for (const auto& [array, copies] : saved.state) {
      if (std::ranges::count(known, array) > 0) continue;
      refuse(reader, "optimizer", "its '", saved.name, "' has the state '", array,
             "', but this rule keeps ", join(known));
    }
    if (weight.tensor) by_tensor[*weight.tensor] = &saved;
  }

  if (manifest.groups.size() != engine.groups().size()) {
    refuse(reader, "optimizer", "it has ", counted(std::ssize(manifest.groups), "parameter group"),
           ", but this one has ", engine.groups().size());
  }
  try {
    engine.check(manifest.groups);
  } catch (const InvalidInput& error) {
    refuse(reader, "optimizer", error.what());
  }
  return by_tensor;
}

}  // namespace shardwise::checkpoint
