// This file defines what a rule is. docs/develop/adding-a-rule.md walks through one.
//
// A rule object holds the coefficients of one update of one tensor. Its maths is generic over an
// element `e`, which a back end supplies for a SIMD vector or a GPU thread:
//
//   e.gradient()              unscaled and clipped
//   e.weight(), e.set_weight  the fp32 master
//   e.state(i), e.set_state   the array that kState[i] names; it starts at zero
//   e.measure(a, b)           in measure(): adds to the two norms that trust_ratio() receives
//   e.trust()                 in apply(): what trust_ratio() returned, or 1
//
// Its numbers have + - * / with each other and with floats, and sqrt, min, max and sign.
#pragma once

#include <array>
#include <bitset>
#include <compare>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "rules/base/settings.h"

// Forced inlining puts the maths inside the caller, which is compiled for a wider instruction set.
#if defined(__CUDACC__)
#define SHARDWISE_MATH __host__ __device__ __forceinline__
#elif !defined(SHARDWISE_MATH)
#define SHARDWISE_MATH __attribute__((always_inline)) inline
#endif

namespace shardwise {

inline constexpr std::size_t kMaxState = 7;
using StateMask = std::bitset<kMaxState>;

/// These count one tensor's steps.
struct StepCounts {
  /// Its state has seen this many updates, the current one included.
  std::int64_t updates = 0;
  /// Its group has taken this many steps, with a gradient for it or not, the current one included.
  std::int64_t steps = 0;
  /// Lookahead has synchronised its slow weights this many times before.
  std::int64_t syncs = 0;

  auto operator<=>(const StepCounts&) const = default;
};

template <class R>
concept Rule = requires(const R rule, const Settings& settings) {
  { R::kName } -> std::convertible_to<std::string_view>;
  { R::kSettings[0] } -> std::convertible_to<Setting>;
  { R::kState[0] } -> std::convertible_to<std::string_view>;
  { R::describe(settings) } -> std::same_as<std::string>;
  { R(settings, StepCounts{}).state_in_use() } -> std::same_as<StateMask>;
};

/// A layer-wise rule sees two norms of its tensor: measure(), then trust_ratio(), then apply().
/// Where adapts() is false, apply() runs alone.
template <class R>
concept LayerwiseRule = Rule<R> && requires(const R rule) {
  { rule.adapts() } -> std::same_as<bool>;
  { rule.trust_ratio(1.0, 1.0) } -> std::same_as<double>;
};

}  // namespace shardwise
