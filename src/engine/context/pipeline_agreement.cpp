#include "engine/context/pipeline_agreement.h"

#include <algorithm>

#include "comm/messages.h"
#include "util/text.h"

namespace shardwise {

void require_agreement_by_stage(const Workspace& space, const std::vector<std::string>& lines) {
  if (!space.is_pipelined()) return require_agreement(*space.world, lines);
  raise_together(*space.everyone, fault_of([&] { require_agreement(*space.world, lines); }));
}

std::vector<std::string> shared_terms(const Updater& updater,
                                      std::span<const Hyperparameters> groups) {
  std::vector<std::string> terms = {
      "the optimizer " + updater.name(),
      counted(std::ssize(groups), "parameter group") + " in its pipeline stage"};
  for (std::size_t group = 0; group < groups.size(); ++group) {
    for (const auto& [name, value] : groups[group]) {
      terms.push_back(concat(name, "=", exact_text(value), " in group ", group));
    }
  }
  return terms;
}

void require_alike_ties(const Workspace& space, std::span<const Parameter> enrolling) {
  std::string fault;
  for (const Tie& tie : space.ties) {
    const bool is_known = tie.tensor < space.table.size();
    const Parameter& before = is_known ? space.table[tie.tensor] : enrolling[tie.tensor];
    const auto after = std::ranges::find(enrolling, before.name, &Parameter::name);
    const std::string terms = parameter_terms(after == enrolling.end() ? before : *after);
    const std::vector<std::string> all = gather_texts(*tie.holders, terms);
    if (!fault.empty() || std::ranges::count(all, terms) == std::ssize(all)) continue;
    fault = "the copies of a tied weight must be alike, but are " + join(all, " and ");
  }
  raise_together(*space.everyone, fault);
}

}  // namespace shardwise
