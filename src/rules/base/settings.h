#pragma once

#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shardwise/options.h"

namespace shardwise {

/// A domain is the values that a setting may take. None admits NaN or infinity.
enum class Domain : std::uint8_t {
  kAnySign,
  kNonNegative,
  kBelowOne,  ///< [0, 1)
  kUpToOne,   ///< [0, 1]
  kCount,     ///< 1, 2, 3, ...
  kFlag,
  kCounts,  ///< A list of kCount, given as "name[0]" and so on. It is empty by default.
};

struct Setting {
  std::string_view name;
  double fallback = 0;
  Domain domain = Domain::kNonNegative;
};

/// These are a group's hyperparameters, checked against a rule's and completed by its defaults.
class Settings {
 public:
  /// Throws InvalidInput for an unknown name, or a value outside its domain.
  Settings(std::span<const Setting> declared, const Hyperparameters& given);

  double operator[](std::string_view name) const;
  [[nodiscard]] bool flag(std::string_view name) const { return (*this)[name] != 0; }
  [[nodiscard]] float single(std::string_view name) const {
    return static_cast<float>((*this)[name]);
  }

  [[nodiscard]] std::vector<std::int64_t> counts(std::string_view name) const;

  [[nodiscard]] const Hyperparameters& values() const { return values_; }

 private:
  Hyperparameters values_;
};

/// Returns each group's settings, which `check` may refuse too. Errors name the rule and the group.
std::vector<Settings> resolve_groups(std::string_view rule, std::span<const Setting> declared,
                                     std::span<const Hyperparameters> groups,
                                     const std::function<void(const Settings&)>& check);

/// Appends one line for each setting of a parameter group, for ranks to compare.
void add_setting_lines(std::vector<std::string>& lines, const Hyperparameters& settings,
                       std::size_t group);

/// Returns the rule and all its settings, as lines that ranks can compare.
std::vector<std::string> settings_signature(std::string_view rule,
                                            std::span<const Settings> groups);

}  // namespace shardwise
