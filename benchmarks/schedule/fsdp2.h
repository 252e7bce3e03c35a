#pragma once

#include "schedule/job.h"
#include "schedule/trace.h"

namespace shardwise::schedule {

/// Returns the schedule of FSDP2 with fully_shard() on each block and on the root, fp32 shards that
/// are gathered in bf16, clip_grad_norm_ and fused AdamW. It is a model, and runs none of PyTorch.
///
/// Blocks stay gathered for as long as the job's do. Below stage 3, where ours never leave, that is
/// until the step.
Trace model_fsdp2(const Job& job, DType reduce_dtype);

}  // namespace shardwise::schedule
