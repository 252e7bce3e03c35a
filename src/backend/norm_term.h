// The maths of a vector norm of any order, generic over the number type as the rules are.
#pragma once

#include <bit>
#include <cstdint>
#include <limits>

#include "rules/base/rule.h"

namespace shardwise {

/// These are the limits of a clamp. NaN passes through them.
struct Bounds {
  float low = -std::numeric_limits<float>::infinity();
  float high = std::numeric_limits<float>::infinity();

  bool operator==(const Bounds&) const = default;
};

/// This says what an element adds to a norm: it is clamped, scaled and raised to `order`.
struct NormTerm {
  Bounds bounds;
  float factor = 1;
  float order = 2;

  template <class Number>
  [[nodiscard]] SHARDWISE_MATH Number magnitude(const Number& element) const {
    const Number value = clamp(element, bounds.low, bounds.high) * factor;
    return value * sign(value) + 0;  // Adding 0 makes a -0 positive.
  }

  /// For a finite order, returns the term's square root, so that the exact sum of squares serves
  /// every order. pow() rounds differently on each device, but products and roots do not.
  template <class Number>
  [[nodiscard]] SHARDWISE_MATH Number root(const Number& element) const {
    const Number base = magnitude(element);
    if (order == 0) return sign(base);
    const float exponent = (order < 0 ? -order : order) * 0.5F;
    const auto whole = static_cast<std::uint32_t>(exponent < 0x1p31F ? exponent : 0x1p31F);
    Number power = 1;
    Number squared = base;
    for (std::uint32_t bits = whole; bits != 0; bits >>= 1) {
      if ((bits & 1) != 0) power = power * squared;
      squared = squared * squared;
    }
    Number rooted = base;
    for (float rest = exponent < 0x1p31F ? exponent - static_cast<float>(whole) : 0; rest > 0;) {
      rooted = sqrt(rooted);
      rest += rest;
      if (rest < 1) continue;
      power = power * rooted;
      rest -= 1;
    }
    return order < 0 ? Number(1) / power : power;
  }

  /// For an infinite order, the norm is the magnitude with the largest key. NaN has the largest.
  [[nodiscard]] SHARDWISE_MATH std::uint32_t key(float magnitude) const {
    const auto bits = std::bit_cast<std::uint32_t>(magnitude);
    if (bits > kInfinityBits) return kNanKey;
    return order > 0 ? bits : kInfinityBits - bits;
  }

  [[nodiscard]] float magnitude_of(std::uint32_t key) const {
    return std::bit_cast<float>(order > 0 || key == kNanKey ? key : kInfinityBits - key);
  }

  static constexpr std::uint32_t kInfinityBits = 0x7F800000;
  static constexpr std::uint32_t kNanKey = 0x7FC00000;
};

}  // namespace shardwise
