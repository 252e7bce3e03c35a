// These serve the rare paths that look at a tensor's elements on the host.
#pragma once

#include <cstdint>

#include "backend/backend.h"
#include "backend/cpu/host_memory.h"
#include "util/digest.h"

namespace shardwise {

inline TensorView host_copy(Backend& backend, const TensorView& values) {
  TensorView copy = allocate_host(values.dtype, values.size);
  backend.copy_one(copy, values);
  return copy;
}

/// Returns a digest of the bits, which is never 0.
inline std::uint64_t digest_of(Backend& backend, const TensorView& values) {
  return digest_of_bytes(values.device == Device::kCpu ? values : host_copy(backend, values)) | 1U;
}

}  // namespace shardwise
