// This estimates a run's cost from its plan and layout alone. Nothing is allocated or sent.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "shardwise/options.h"
#include "shardwise/report.h"

namespace shardwise {

struct Workload {
  /// All parameters are trainable, and have one dtype.
  std::int64_t parameters = 0;
  DType dtype = DType::kFloat32;
  /// Stage 3 keeps this many unsharded from the forward pass to the backward pass.
  std::int64_t root_parameters = 0;
  int ranks = 1;
  int nodes = 1;
  /// Each rank runs this many per step, all but the last under no_sync.
  std::int64_t micro_batches = 1;
  /// The name is empty for a custom optimizer.
  std::string rule = {};
  Hyperparameters settings = {};
  /// Only a custom optimizer needs this.
  double state_bytes_per_parameter = 0;
};

/// The bytes are one rank's. Under a custom optimizer ranks differ, and this is their mean.
struct Estimate {
  /// The text is that of the printed plan, and is empty for a custom optimizer.
  std::string rule;
  /// This is the peak, without message buffers.
  MemoryUse memory;
  /// A step that forms the mean gradient sends this much.
  std::int64_t bytes_sent = 0;
  /// A step that compresses sends this much, if there is any such step.
  std::optional<std::int64_t> compressed_bytes_sent;
};

/// Throws InvalidInput for options or settings that an engine would refuse.
Estimate estimate(const Workload& workload, const Options& options);

}  // namespace shardwise
