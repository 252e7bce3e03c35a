#include "backend/cuda/cuda.h"
#include "shardwise/error.h"

namespace shardwise::cuda {

void set_frontend(Frontend /*calls*/) {}  // NOLINT(performance-unnecessary-value-param)

gpu::Platform& platform() {
  throw InvalidInput(
      "the parameters are on a CUDA device, but this build of shardwise has no CUDA back end; "
      "install it again with nvcc on PATH, or keep the model on the CPU");
}

Support support() { return {.problem = "this build of shardwise has no CUDA back end"}; }

}  // namespace shardwise::cuda
