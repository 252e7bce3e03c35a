#pragma once

#include <cstdint>

#include "schedule/job.h"
#include "schedule/trace.h"

namespace shardwise::schedule {

struct Recording {
  Trace trace;
  std::int64_t peak_buffer_bytes = 0;
  /// This has the weights, gradients, state and message buffers, but no activations.
  std::int64_t peak_device_bytes = 0;
};

/// Runs the real engine as rank 0 for kRecordedSteps steps, and calls it as PyTorch's hooks do.
Recording record_training(const Job& job);

}  // namespace shardwise::schedule
