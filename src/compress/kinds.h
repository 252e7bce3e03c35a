#pragma once

#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "engine/update/updater.h"
#include "rules/base/settings.h"

namespace shardwise {

/// This describes a compressed optimizer, before it has settings.
struct CompressedKind {
  std::string name;
  std::string title;
  std::vector<Setting> settings;
  /// These settings decide when ranks communicate, so they must be equal in all parameter groups.
  /// The first is the step after which the variance is frozen.
  std::vector<std::string> schedule;
  /// The arrays are at the positions that rules/compressed_passes.h gives them.
  std::vector<std::string> state;
  /// Returns how many gradients the variance will have seen when it is frozen.
  std::int64_t (*variance_updates)(const Settings&) = nullptr;
  std::unique_ptr<Updater> (*make)(EngineContext&, const CompressedKind&) = nullptr;

  /// Returns null if there is none by that name.
  static const CompressedKind* find(std::string_view name);

  /// Throws InvalidInput, naming the setting at fault, unless the optimizer can run with these.
  [[nodiscard]] std::vector<Settings> resolve(std::span<const Hyperparameters> groups) const;

  /// Returns a warning if these settings are unwise, or else an empty text.
  [[nodiscard]] std::string warning(std::span<const Settings> groups) const;
};

CompressedKind one_bit_adam();
CompressedKind zero_one_adam();
CompressedKind one_bit_lamb();

/// Returns the settings that all three have, followed by `own`.
std::vector<Setting> with_adam_settings(std::initializer_list<Setting> own);

}  // namespace shardwise
