#include "compress/kinds.h"

#include <algorithm>
#include <iomanip>

#include "shardwise/error.h"
#include "util/text.h"

namespace shardwise {
namespace {

void require_ordered(const Settings& s, std::string_view low, std::string_view high) {
  if (s.values().contains(low) && s[low] > s[high]) {
    throw InvalidInput(concat(low, " is ", s[low], ", which is above ", high, ", ", s[high]));
  }
}

}  // namespace

std::vector<Setting> with_adam_settings(std::initializer_list<Setting> own) {
  std::vector<Setting> all = {
      {"lr", 1e-3},
      {"beta1", 0.9, Domain::kBelowOne},
      {"beta2", 0.999, Domain::kBelowOne},
      {"eps", 1e-8},
      {"weight_decay", 0},
  };
  all.insert(all.end(), own);
  return all;
}

const CompressedKind* CompressedKind::find(std::string_view name) {
  static const std::array kinds = {one_bit_adam(), zero_one_adam(), one_bit_lamb()};
  const auto* found = std::ranges::find(kinds, name, &CompressedKind::name);
  return found == kinds.end() ? nullptr : found;
}

std::vector<Settings> CompressedKind::resolve(std::span<const Hyperparameters> groups) const {
  if (groups.empty()) throw InvalidInput(name + " needs a parameter group");
  std::vector<Settings> resolved = resolve_groups(name, settings, groups, [&](const Settings& s) {
    if (s[schedule[0]] < 2) {
      throw InvalidInput(concat(schedule[0], " must be at least 2, but is ", s[schedule[0]]));
    }
    if (s.single("eps") == 0) {
      throw InvalidInput("eps must be above 0: it is the divisor wherever there is no variance");
    }
    require_ordered(s, "min_coeff", "max_coeff");
    require_ordered(s, "factor_min", "factor_max");
  });
  for (std::size_t group = 1; group < resolved.size(); ++group) {
    for (const std::string& setting : schedule) {
      if (resolved[group][setting] == resolved[0][setting]) continue;
      throw InvalidInput(concat(name, ": ", setting, " must be the same in all groups, but is ",
                                resolved[0][setting], " in group 0 and ", resolved[group][setting],
                                " in group ", group));
    }
  }
  return resolved;
}

std::string CompressedKind::warning(std::span<const Settings> groups) const {
  for (const Settings& s : groups) {
    const double gathered = warmed_up(s["beta2"], {.updates = variance_updates(s)});
    if (gathered >= 0.1) continue;
    return concat(schedule[0], "=", s[schedule[0]], " is very early for beta2=", s["beta2"],
                  ": the variance will be frozen at ", std::setprecision(2), 100 * gathered,
                  "% of its true size, which inflates every later update. Freeze later, or lower "
                  "beta2");
  }
  return "";
}

}  // namespace shardwise
