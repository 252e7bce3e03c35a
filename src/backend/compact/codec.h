// One element's way into each Encoding and back. The GPU runs this text, and
// backend/cpu/codec-inl.h has the same in vectors.
//
// Rounding is stochastic, up or down with the odds that make it right on average. To the nearest
// code, a change of less than half a code would be lost in every step: a weight would stand still
// at a low rate, and a variance would never decay.
#pragma once

#include <bit>
#include <cstdint>

#include "backend/compact/encoding.h"
#include "rules/base/rule.h"

namespace shardwise::codec {

using Word = std::uint32_t;

inline constexpr Word kMagnitude = 0x7FFFFFFF;
inline constexpr Word kInfinity = 0x7F800000;
inline constexpr Word kNan = 0x7FC00000;
inline constexpr float kLeastNormal = 0x1p-126F;

/// With this as the noise, every encoding rounds to the nearest code.
inline constexpr Word kNoNoise = 0x80000000;

SHARDWISE_MATH Word bits_of(float value) { return std::bit_cast<Word>(value); }
SHARDWISE_MATH float float_of(Word bits) { return std::bit_cast<float>(bits); }
SHARDWISE_MATH float widen(Word bf16) { return float_of(bf16 << 16); }

/// These are the arrays that have noise of their own.
inline constexpr std::size_t kMaster = kMaxCompact;
static_assert(kMaster < 4, "noise_of_group() tells four arrays apart");

/// Returns the noise of a group's first element, from Wellons's lowbias32. The group's number in
/// its tensor enters, but no rank or thread does, so sharding changes no bit.
SHARDWISE_MATH Word noise_of_group(Word key, Word group, std::size_t array) {
  Word r = (group * 4 + static_cast<Word>(array)) ^ key;
  r = (r ^ r >> 16) * 0x7FEB352D;
  r = (r ^ r >> 15) * 0x846CA68B;
  return r ^ r >> 16;
}

/// Steps of the golden ratio spread the others evenly. Each element's noise is still uniform, and
/// new in every step, but it costs one addition.
constexpr Word noise_at(Word of_group, Word position) { return of_group + position * 0x9E3779B1; }

/// Returns the value's bits, to be cut off above the low `kBits`.
template <int kBits>
SHARDWISE_MATH Word with_noise(float value, Word noise) {
  const Word bits = bits_of(value);
  const bool is_nan = static_cast<std::int32_t>(bits & kMagnitude) > std::int32_t{kInfinity};
  return is_nan ? kNan : bits + (noise >> (32 - kBits));
}

SHARDWISE_MATH Word to_bf16(float value, Word noise) { return with_noise<16>(value, noise) >> 16; }

/// A 24-bit master is its nearest bf16, which is the weight, plus a signed byte of 256ths of that
/// weight's last place.
struct Master24 {
  static SHARDWISE_MATH Word round(float value, Word noise) { return with_noise<8>(value, noise); }
  static SHARDWISE_MATH Word weight_of(Word rounded) { return (rounded + 0x8000) >> 16; }
  static SHARDWISE_MATH Word rest_of(Word rounded) { return rounded >> 8; }

  /// The weight may have been edited, and the old rest would turn a zero into NaN.
  static SHARDWISE_MATH float decode(Word weight, std::int32_t rest) {
    const Word master = (weight << 16) + (static_cast<Word>(rest) << 8);
    return float_of(master & kMagnitude) >= kLeastNormal ? float_of(master) : widen(weight);
  }
};

/// An 8-bit code is a small float with 4 bits of mantissa: the one for |x| + s, counted from s, the
/// group's scale, which is a power of 2. So codes lie 3 to 6% apart, except below s, where they go
/// evenly to zero. It takes no division or root, and its rounding is right on average in x itself.
template <bool kIsSigned>
struct Float8 {
  static constexpr int kDropped = 23 - 4;
  static constexpr Word kExponents = kIsSigned ? 8 : 16;

  /// Returns the exponent of the least scale that has a code above the magnitude with these bits,
  /// and under which all codes are normal numbers.
  static SHARDWISE_MATH Word scale(Word largest) {
    const Word above = ((largest + (1 << 20)) >> 23) + 1;
    return above > kExponents + 5 ? above - kExponents : 5;
  }

  static SHARDWISE_MATH Word encode(float value, Word scale, Word noise) {
    const Word size = bits_of(value) & kMagnitude;
    const Word shifted = bits_of(float_of(size) + float_of(scale << 23));
    const Word code = (shifted - (scale << 23) + (noise >> (32 - kDropped))) >> kDropped;
    if constexpr (kIsSigned) return code | (bits_of(value) >> 24 & 0x80);
    // A square that is not zero stays so, since Adam divides by its root.
    const Word least = size < 1 ? size : 1;
    return code > least ? code : least;
  }

  static SHARDWISE_MATH float decode(Word code, Word scale) {
    const Word sign = kIsSigned ? code & 0x80 : 0;
    const Word from = sign << 24 | scale << 23;
    return float_of(from + ((code - sign) << kDropped)) - float_of(from);
  }
};

using Signed8 = Float8<true>;
using Square8 = Float8<false>;

}  // namespace shardwise::codec
