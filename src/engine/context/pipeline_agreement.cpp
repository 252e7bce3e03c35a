#include "engine/context/pipeline_agreement.h"

#include <algorithm>

#include "comm/messages.h"
#include "util/text.h"

namespace shardwise {

void require_agreement_by_pp_stage(const EngineContext& context, const std::vector<std::string>& lines) {
  if (!context.is_pipelined()) return require_agreement(*context.dp_group, lines);
  raise_on_all_ranks(*context.world, invalid_input_from([&] { require_agreement(*context.dp_group, lines); }));
}

std::vector<std::string> shared_signature(const Updater& updater,
                                      std::span<const Hyperparameters> groups) {
  std::vector<std::string> signature = {
      "the optimizer " + updater.name(),
      counted(std::ssize(groups), "parameter group") + " in its pipeline stage"};
  for (std::size_t group = 0; group < groups.size(); ++group) {
    for (const auto& [name, value] : groups[group]) {
      signature.push_back(concat(name, "=", exact_text(value), " in group ", group));
    }
  }
  return signature;
}

void require_alike_ties(const EngineContext& context, std::span<const Parameter> registering) {
  std::string error_text;
  for (const Tie& tie : context.ties) {
    const bool is_known = tie.tensor < context.table.size();
    const Parameter& before = is_known ? context.table[tie.tensor] : registering[tie.tensor];
    const auto after = std::ranges::find(registering, before.name, &Parameter::name);
    const std::string signature = parameter_signature(after == registering.end() ? before : *after);
    const std::vector<std::string> all = gather_texts(*tie.holders, signature);
    if (!error_text.empty() || std::ranges::count(all, signature) == std::ssize(all)) continue;
    error_text = "the copies of a tied weight must be alike, but are " + join(all, " and ");
  }
  raise_on_all_ranks(*context.world, error_text);
}

}  // namespace shardwise
