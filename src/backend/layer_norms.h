#pragma once

#include <array>
#include <cmath>

#include "backend/exact_sum.h"
#include "rules/base/rule.h"

namespace shardwise {

/// These are the squares of a layer-wise rule's two norms.
using NormSums = std::array<ExactSum, 2>;

/// A layer-wise rule's passes hand each other this for a tensor. It lies beside the state, so that
/// the host need not wait for a GPU between them. Ranks can add it as 64-bit integers.
struct LayerNorms {
  NormSums squares = {};
  float trust = 0;
};

template <class R>
SHARDWISE_MATH float trust_from(const R& rule, const NormSums& squares) {
  return static_cast<float>(
      rule.trust_ratio(std::sqrt(squares[0].value()), std::sqrt(squares[1].value())));
}

}  // namespace shardwise
