#pragma once

#include <memory>

#include "backend/backend.h"
#include "backend/gpu/accelerator.h"

namespace shardwise::gpu {

/// Each of the few pinned buffers between host and device has this size.
inline constexpr std::int64_t kPinnedBytes = 4 << 20;

/// This back end runs every job as a kernel, so all of a job's memory must be on the device.
std::unique_ptr<Backend> make_kernel_backend(Accelerator& accelerator);

/// This back end is for a model on a GPU. A job with any of its memory on the host runs there, on
/// `threads` threads. With `offload`, state is in host memory, and so the CPU runs the rules.
std::unique_ptr<Backend> make_backend(std::unique_ptr<Accelerator> accelerator, int threads,
                                      bool offload, std::int64_t pinned_bytes = kPinnedBytes);

}  // namespace shardwise::gpu
