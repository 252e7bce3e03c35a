#pragma once

#include <cstddef>

#include "schedule/trace.h"

namespace shardwise::schedule {

/// These are assumptions, not measurements: round figures for nodes of 8 recent GPUs.
struct Rates {
  /// A GPU sustains these in the model's matrix products, and in kernels that only stream memory.
  double tflops = 500;
  double memory_gb_per_s = 2500;
  /// A GPU sends this much to the others of its node.
  double link_gb_per_s = 300;
  /// A node sends this much to other nodes, over all of its network cards.
  double network_gb_per_s = 200;
  /// A collective on device memory takes this long for each hop of its algorithm.
  double hop_us = 2;
  /// These two are for collectives on host memory, in which Gloo has a message for each peer.
  double host_hop_us = 20;
  double host_gb_per_s = 1;
  /// The host takes this long to queue a kernel, and to start a collective.
  double launch_us = 10;
  double start_us = 50;
};

/// Plays the trace at these rates. Returns the seconds from the end of the model's compute in
/// `step` to the same point of the next, which is one whole turn of the training loop.
double predict_seconds(const Trace& trace, const Rates& rates, std::size_t step = kWarmUpSteps);

/// Returns the seconds of the model's compute in `step`, which no schedule can beat.
double compute_seconds(const Trace& trace, const Rates& rates, std::size_t step = kWarmUpSteps);

}  // namespace shardwise::schedule
