// What a run would cost, from its plan and layout alone. Nothing is allocated or sent.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "shardwise/options.h"
#include "shardwise/report.h"

namespace shardwise {

struct Workload {
  /// All trainable, and of one dtype.
  std::int64_t parameters = 0;
  DType dtype = DType::kFloat32;
  /// Those of them that stage 3 keeps whole from the forward pass to the backward pass.
  std::int64_t root_parameters = 0;
  int ranks = 1;
  int nodes = 1;
  /// Per rank and step. All but the last run under no_sync.
  std::int64_t micro_batches = 1;
  /// Empty for a user's optimizer.
  std::string rule = {};
  Hyperparameters settings = {};
  /// Of a user's optimizer.
  double state_bytes_per_parameter = 0;
};

/// Bytes for one rank. Under a user's optimizer ranks differ, and this is their mean.
struct Estimate {
  /// As the printed plan has it. Empty for a user's optimizer.
  std::string rule;
  /// At its largest, without message buffers.
  MemoryUse memory;
  /// In a step that forms the mean gradient.
  std::int64_t bytes_sent = 0;
  /// In a step that compresses. None if no step would.
  std::optional<std::int64_t> compressed_bytes_sent;
};

/// Throws InvalidInput for options or settings that an engine would refuse.
Estimate estimate(const Workload& workload, const Options& options);

}  // namespace shardwise
