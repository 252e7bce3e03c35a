// These SIMD kernels are for the format of backend/block_scale.h. They work as those of kernels.h.
#pragma once

#include "backend/backend.h"
#include "layout/layout.h"

namespace shardwise::cpu {

void encode_int8(const Int8Encode& job, Range range);
void add_int8(const Int8Sum& job, Range range);

}  // namespace shardwise::cpu
