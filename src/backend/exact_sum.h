#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <limits>

namespace shardwise {

/// A sum of non-negative floats with no rounding, so that the order of its terms cannot matter.
///
/// It is a fixed-point integer as wide as fp32's whole range, in 32-bit digits. Each digit has a
/// 64-bit word, which leaves room to put off carries, and lets ranks add sums word by word.
class ExactSum {
 public:
  static constexpr std::size_t kWords = 10;
  /// The word that holds flags in place of a digit. Sums combine it with OR, or by adding.
  static constexpr std::size_t kNonFinite = kWords - 1;

  constexpr void add(float term) {
    const auto bits = std::bit_cast<std::uint32_t>(term);
    const std::uint32_t exponent = bits >> 23 & 0xFF;
    const std::uint32_t fraction = bits & 0x7FFFFF;
    if (exponent == 0xFF) {
      words_[kNonFinite] |= fraction == 0 ? kInfinity : kNan;
      return;
    }
    const std::uint32_t shift = exponent == 0 ? 0 : exponent - 1;
    const std::uint64_t significand = exponent == 0 ? fraction : fraction | 0x800000;
    const std::uint64_t placed = significand << shift % 32;
    words_[shift / 32] += placed & kDigit;
    words_[shift / 32 + 1] += placed >> 32;
  }

  constexpr ExactSum& operator+=(const ExactSum& other) {
    for (std::size_t i = 0; i < kNonFinite; ++i) words_[i] += other.words_[i];
    words_[kNonFinite] |= other.words_[kNonFinite];
    carry();
    return *this;
  }

  [[nodiscard]] constexpr std::uint64_t word(std::size_t index) const { return words_[index]; }

  /// The result is NaN or infinity if a term was.
  [[nodiscard]] constexpr double value() const {
    if (words_[kNonFinite] >= kNan) return std::numeric_limits<double>::quiet_NaN();
    if (words_[kNonFinite] != 0) return std::numeric_limits<double>::infinity();
    // Equal sums must round alike, whichever carries they have put off.
    ExactSum canonical = *this;
    canonical.carry();
    double total = 0;
    double place = 0x1p-149;  // The smallest fp32.
    for (std::size_t i = 0; i < kNonFinite; ++i, place *= 0x1p32) {
      total += static_cast<double>(canonical.words_[i]) * place;
    }
    return total;
  }

 private:
  static constexpr std::uint64_t kDigit = 0xFFFFFFFF;
  // These are far enough apart that adding the words of many ranks keeps them distinct.
  static constexpr std::uint64_t kInfinity = 1;
  static constexpr std::uint64_t kNan = std::uint64_t{1} << 32;

  constexpr void carry() {
    for (std::size_t i = 0; i + 1 < kNonFinite; ++i) {
      words_[i + 1] += words_[i] >> 32;
      words_[i] &= kDigit;
    }
  }

  std::array<std::uint64_t, kWords> words_{};
};

}  // namespace shardwise
