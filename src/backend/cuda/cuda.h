// CUDA as the rest of the library sees it. A build without CUDA has all of this, and refuses.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "backend/gpu/accelerator.h"

namespace shardwise::cuda {

/// A framework can supply its own stream and allocator. Without them, work goes to the default
/// stream, and memory comes from the driver's pool.
struct Frontend {
  /// The calling thread's stream on that device, as a cudaStream_t.
  std::function<std::uintptr_t(int device)> stream;
  /// As Accelerator::allocate(), on that stream.
  std::function<std::shared_ptr<void>(int device, std::int64_t bytes)> allocate;
};

/// Call before any device is opened.
void set_frontend(Frontend calls);

/// Throws InvalidInput in a build without CUDA.
gpu::Platform& platform();

struct Support {
  bool built = false;
  /// Such as "sm_80, sm_90" and "13.0".
  std::string architectures = {};
  std::string runtime = {};
  /// The names of the GPUs that can be used, or why there are none.
  std::vector<std::string> devices = {};
  std::string problem = {};
};

Support support();

}  // namespace shardwise::cuda
