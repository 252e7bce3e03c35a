// The 8-bit format in which shard groups exchange their sums. Each block has a scale, which is the
// least bf16 that no element's magnitude exceeds. An element is a whole number of 127ths of that.
#pragma once

#include <bit>
#include <cstdint>

#include "rules/base/rule.h"

namespace shardwise::block_scale {

inline constexpr float kLevels = 127;

/// A block with an element that is not finite has this scale, so all of it decodes to NaN.
inline constexpr std::uint16_t kNotFinite = 0x7FC0;

/// Returns the bf16 bits of the scale that `value` needs. Larger scales have larger bits.
SHARDWISE_MATH std::uint16_t needed_for(float value) {
  const std::uint32_t bits = ((std::bit_cast<std::uint32_t>(value) & 0x7FFFFFFF) + 0xFFFF) >> 16;
  return bits >= 0x7F80 ? kNotFinite : static_cast<std::uint16_t>(bits);
}

SHARDWISE_MATH float value_of(std::uint16_t scale) {
  return std::bit_cast<float>(static_cast<std::uint32_t>(scale) << 16);
}

template <class Number>
SHARDWISE_MATH Number decode(const Number& code, float scale) {
  return scale * (code / kLevels);
}

}  // namespace shardwise::block_scale
