#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "shardwise/tensor.h"

namespace shardwise {

/// Returns a 64-bit fingerprint, by which ranks compare texts without sending them. Pass an earlier
/// digest as `before` to fingerprint a sequence.
std::uint64_t digest(std::string_view text, std::uint64_t before = 0);
std::uint64_t digest_of_flags(const std::vector<bool>& flags);
/// The view must be of host memory.
std::uint64_t digest_of_bytes(const TensorView& host);

/// Returns the memory of a vector or span, whose items must have no padding.
template <class Items>
std::string_view letters_of(const Items& items) {
  return {reinterpret_cast<const char*>(items.data()), items.size() * sizeof(*items.data())};
}

}  // namespace shardwise
