// Makes CUDA the platform of backend/gpu, which knows of none by name.
#include <atomic>

#include "backend/cuda/cuda.h"
#include "backend/gpu/accelerator.h"

namespace shardwise::gpu {
namespace {

std::atomic<Platform*> replacement = nullptr;

}  // namespace

Platform& platform() {
  Platform* other = replacement;
  return other != nullptr ? *other : cuda::platform();
}

void replace_platform(Platform* other) { replacement = other; }

}  // namespace shardwise::gpu
