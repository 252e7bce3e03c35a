#pragma once

#include <cstdint>
#include <string_view>

#include "schedule/models.h"
#include "shardwise/options.h"

namespace shardwise::schedule {

/// A job trains a model in bf16 on GPUs, and clips the gradient's norm.
struct Job {
  Architecture architecture = kLlama7B;
  int ranks = 8;
  Options options = {};
  std::string_view rule = "adamw";
  int micro_batches = 1;
  /// Each rank has this many in a micro-batch.
  std::int64_t tokens = 2 * kSequenceLength;
};

}  // namespace shardwise::schedule
