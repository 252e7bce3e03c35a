#pragma once

#include <cstdint>

#include "shardwise/tensor.h"

namespace shardwise {

/// The memory is zeroed and aligned for SIMD. It is freed when the last view of it is gone.
TensorView allocate_host(DType dtype, std::int64_t size);

}  // namespace shardwise
