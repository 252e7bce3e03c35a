#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

namespace shardwise {

/// Returns a 64-bit fingerprint, by which ranks compare texts without sending them. Pass an earlier
/// digest as `before` to fingerprint a sequence.
std::uint64_t digest(std::string_view text, std::uint64_t before = 0);
std::uint64_t digest_of_flags(const std::vector<bool>& flags);

}  // namespace shardwise
