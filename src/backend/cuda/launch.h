#pragma once

#include <cuda_runtime_api.h>

#include <vector>

#include "backend/gpu/jobs.h"

namespace shardwise::cuda {

/// The kernel runs on the current device.
cudaError_t launch_kernel(const gpu::Launch& launch, cudaStream_t stream);

/// Returns those that the kernels were compiled for, such as 800 for sm_80.
std::vector<int> compiled_architectures();

}  // namespace shardwise::cuda
