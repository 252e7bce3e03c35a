// The tests and the benchmark both take their counts, and what each one means, from here.
#pragma once

#include <cstddef>
#include <cstdint>

#include "schedule/trace.h"

namespace shardwise::schedule {

/// These count what the host starts in one step.
struct Counts {
  /// These are all collectives on device memory, however small.
  int data_collectives = 0;

  /// A control exchange is a collective on host memory. It is blocking if the host waits for it
  /// with no model compute queued since it was started.
  int blocking_exchanges = 0;
  int other_exchanges = 0;

  /// The host waits for the device whenever it reads from it or waits for a mark.
  int device_waits = 0;

  /// These are the kernels and copies besides the model's own.
  int launches = 0;

  /// This rank sends these in data collectives.
  std::int64_t bytes_sent = 0;

  /// A collective's bytes are overlapped if model compute is queued after its start, and before the
  /// compute stream has to wait for it. That wait may be direct, or come through a mark, a later
  /// collective or the host. Whether the compute lasts long enough is left to the prediction.
  std::int64_t overlapped_bytes = 0;

  [[nodiscard]] double overlapped_share() const {
    return static_cast<double>(overlapped_bytes) / static_cast<double>(bytes_sent);
  }

  bool operator==(const Counts&) const = default;
};

/// The trace must have a further step, in which the last collectives of this one may be waited for.
Counts count_step(const Trace& trace, std::size_t step = kWarmUpSteps);

}  // namespace shardwise::schedule
