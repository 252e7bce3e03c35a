// Tensors travel between files and the back end as plain bytes, whatever their dtype.
#pragma once

#include <array>
#include <span>
#include <string_view>

#include "backend/backend.h"

namespace shardwise::checkpoint {

inline TensorView bytes_of(const TensorView& view) {
  return {view.data, view.bytes(), DType::kByte, view.device, view.owner};
}

/// Only for reading from.
inline TensorView bytes_of(std::string_view host) {
  return {const_cast<char*>(host.data()), std::ssize(host), DType::kByte};
}

/// Fills `host` with the bytes of `tensor` from `offset` on.
inline void copy_out(Backend& backend, std::span<char> host, const TensorView& tensor,
                     std::int64_t offset) {
  const TensorView to{host.data(), std::ssize(host), DType::kByte};
  backend.copy(std::array{Copy{to, bytes_of(tensor).slice(offset, to.size)}});
}

/// Overwrites the bytes of `tensor` from `offset` on.
inline void copy_in(Backend& backend, const TensorView& tensor, std::int64_t offset,
                    std::string_view host) {
  backend.copy(std::array{Copy{bytes_of(tensor).slice(offset, std::ssize(host)), bytes_of(host)}});
}

}  // namespace shardwise::checkpoint
