#include "checkpoint/fit.h"

#include <set>

#include "comm/messages.h"
#include "util/lists.h"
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

/// Returns the saved tensors in the order of `weights`.
std::vector<const SavedTensor*> require_same_model(const Reader& reader, const Weights& weights) {
  std::map<std::string_view, const SavedTensor*> left;
  for (const SavedTensor& saved : reader.manifest().tensors) left[saved.name] = &saved;

  return mapped(weights.all(), [&](const Weights::Weight& weight) {
    const FrontendArray& ours = weight.array;
    const auto found = left.extract(ours.name);
    if (!found) refuse(reader, "model", "it has no '", ours.name, "'");
    const Array& theirs = reader.array(weight_key(ours.name));
    const Shape& shape = weight.split != nullptr ? weight.split->split.shape : ours.shape;
    if (theirs.type->name != ours.dtype || theirs.shape != shape) {
      refuse(reader, "model", "its '", ours.name, "' is ", theirs.type->name, " ",
             shape_text(theirs.shape), ", but this model's is ", ours.dtype, " ",
             shape_text(shape));
    }
    return found.mapped();
  });
}

}  // namespace

void require_nothing_left(const Reader& reader, const Weights& weights, Communicator& pp_group,
                          Communicator& world) {
  std::set<std::string_view> ours;
  for (const Weights::Weight& weight : weights.all()) ours.insert(weight.array.name);
  const std::vector<SavedTensor>& saved = reader.manifest().tensors;
  const std::vector<bool> taken = any_of_ranks(
      pp_group, mapped(saved, [&](const SavedTensor& t) { return ours.contains(t.name); }));
  try_on_all_ranks(world, [&] {
    for (const std::size_t left : where(taken, std::logical_not())) {
      refuse(reader, "model", "it has '", saved[left].name, "', but this model does not");
    }
  });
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
      if (contains(known, array) || is_exchange_error(array)) continue;
      refuse(reader, "optimizer", "its '", saved.name, "' has the state '", array,
             "', but this rule keeps ", join(known));
    }
    if (weight.tensor) by_tensor[*weight.tensor] = &saved;
  }

  for (std::size_t tensor = 0; tensor < by_tensor.size(); ++tensor) {
    const std::string& name = engine.context().table[tensor].name;
    if (!manifest.left_out.contains(name) || !engine.context().table.is_placed(tensor)) continue;
    refuse(reader, "model", "it leaves '", name, "' out as frozen, but here that is trained. ",
           "Keep it frozen until after the load");
  }

  if (manifest.groups.size() != engine.groups().size()) {
    refuse(reader, "optimizer", "it has ", counted(std::ssize(manifest.groups), "parameter group"),
           ", but this one has ", engine.groups().size());
  }
  if (const std::string error = error_from([&] { engine.check(manifest.groups); });
      !error.empty()) {
    refuse(reader, "optimizer", error);
  }
  return by_tensor;
}

}  // namespace shardwise::checkpoint
