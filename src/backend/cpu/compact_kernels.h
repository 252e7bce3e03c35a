#pragma once

#include "backend/cpu/kernels.h"

namespace shardwise::cpu {

/// These are Kernels::measure and Kernels::apply for spans with compact arrays.
void measure_compact(const UpdateSpan& span, Range range, NormSums& sums);
void apply_compact(const UpdateSpan& span, Range range);

}  // namespace shardwise::cpu
