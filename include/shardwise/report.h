#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace shardwise {

/// A step's report is the same on every rank, apart from `bytes_sent` and `wait_seconds`. But where
/// a compressed rule forms no mean gradient, each shard group has its own norm and clip factor.
struct StepReport {
  /// This is the norm of the unscaled mean gradient, before clipping.
  double grad_norm = 0;
  double clip_factor = 1;
  /// A gradient was not finite, so no weight and no state changed.
  bool skipped = false;
  std::int64_t skipped_in_a_row = 0;
  /// This rank has sent this much since the step before.
  std::int64_t bytes_sent = 0;
  /// A step on the mean gradient is "exact". Compressed rules also have "compressed", "local", and
  /// "frozen" for what would have been compressed if there were several shard groups.
  std::string phase = "exact";
  /// Layer-wise rules fill this in, by tensor name.
  std::map<std::string, double> trust_ratios;
  /// Show this to the user unless it is empty.
  std::string warning;
  /// This rank's CPU has spent this long on exchanges with other ranks since the step before.
  double wait_seconds = 0;
};

/// These are bytes on this rank.
struct MemoryUse {
  std::int64_t weights = 0;
  /// This counts master weights and the rule's state.
  std::int64_t state = 0;
  std::int64_t gradients = 0;
  /// This counts the buffers for messages, and for weights that are kept on disk.
  std::int64_t buffers = 0;
};

}  // namespace shardwise
