#pragma once

#include <memory>

#include "backend/backend.h"
#include "backend/gpu/accelerator.h"

namespace shardwise::gpu {

/// Runs every job as a kernel, so all of a job's memory must be on the device.
std::unique_ptr<Backend> make_kernel_backend(Accelerator& accelerator);

}  // namespace shardwise::gpu
