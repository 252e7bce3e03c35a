#pragma once

#include <cstdint>
#include <string_view>

namespace shardwise {

/// Returns a 64-bit fingerprint, by which ranks compare texts without sending them. Pass an earlier
/// digest as `before` to fingerprint a sequence.
std::uint64_t digest(std::string_view text, std::uint64_t before = 0);

}  // namespace shardwise
