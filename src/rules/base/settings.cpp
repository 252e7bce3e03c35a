#include "rules/base/settings.h"

#include <cmath>

#include "shardwise/error.h"
#include "util/lists.h"
#include "util/text.h"

namespace shardwise {
namespace {

void check(const Setting& setting, double value) {
  const auto require = [&](bool holds, std::string_view rule) {
    if (!holds) {
      throw InvalidInput(concat(setting.name, " must be ", rule, ", but is ", exact_text(value)));
    }
  };
  require(std::isfinite(value), "a finite number");
  switch (setting.domain) {
    case Domain::kAnySign:
      return;
    case Domain::kNonNegative:
      return require(value >= 0, "at least 0");
    case Domain::kBelowOne:
      return require(value >= 0 && value < 1, "at least 0 and below 1");
    case Domain::kUpToOne:
      return require(value >= 0 && value <= 1, "between 0 and 1");
    case Domain::kCount:
    case Domain::kCounts:
      return require(value >= 1 && value < 0x1p53 && value == std::floor(value),
                     "a whole number of at least 1");
    case Domain::kFlag:
      return require(value == 0 || value == 1, "true or false");
  }
}

/// Returns the entries of the list with this name.
std::vector<Hyperparameters::const_iterator> entries_of(std::string_view name,
                                                        const Hyperparameters& all) {
  std::vector<Hyperparameters::const_iterator> entries;
  for (;;) {
    const auto found = all.find(concat(name, "[", entries.size(), "]"));
    if (found == all.end()) return entries;
    entries.push_back(found);
  }
}

}  // namespace

Settings::Settings(std::span<const Setting> declared, const Hyperparameters& given) {
  for (const Setting& setting : declared) {
    if (setting.domain == Domain::kCounts) {
      for (const auto& entry : entries_of(setting.name, given)) {
        check({entry->first, 0, setting.domain}, entry->second);
        values_.insert(*entry);
      }
      continue;
    }
    const auto found = given.find(setting.name);
    const double value = found == given.end() ? setting.fallback : found->second;
    check(setting, value);
    values_.emplace(setting.name, value);
  }
  for (const auto& [name, value] : given) {
    if (values_.contains(name)) continue;
    throw InvalidInput(concat("there is no setting '", name, "'; the rule has ",
                              join(mapped(declared, &Setting::name))));
  }
}

double Settings::operator[](std::string_view name) const {
  const auto found = values_.find(name);
  if (found == values_.end()) throw Error(concat("a rule read the undeclared setting ", name));
  return found->second;
}

std::vector<std::int64_t> Settings::counts(std::string_view name) const {
  return mapped(entries_of(name, values_),
                [](const auto& entry) { return static_cast<std::int64_t>(entry->second); });
}

std::vector<Settings> resolve_groups(std::string_view rule, std::span<const Setting> declared,
                                     std::span<const Hyperparameters> groups,
                                     const std::function<void(const Settings&)>& check) {
  std::vector<Settings> resolved;
  for (std::size_t group = 0; group < groups.size(); ++group) {
    try {
      check(resolved.emplace_back(declared, groups[group]));
    } catch (const InvalidInput& error) {
      throw InvalidInput(concat(rule, ", parameter group ", group, ": ", error.what()));
    }
  }
  return resolved;
}

void add_setting_lines(std::vector<std::string>& lines, const Hyperparameters& settings,
                       std::size_t group) {
  for (const auto& [name, value] : settings) {
    lines.push_back(name + "=" + exact_text(value) + " in group " + std::to_string(group));
  }
}

std::vector<std::string> settings_signature(std::string_view rule,
                                            std::span<const Settings> groups) {
  std::vector<std::string> signature = {concat("the rule ", rule)};
  for (std::size_t i = 0; i < groups.size(); ++i)
    add_setting_lines(signature, groups[i].values(), i);
  return signature;
}

}  // namespace shardwise
