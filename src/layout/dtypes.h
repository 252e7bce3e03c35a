#pragma once

#include <compare>

#include "shardwise/tensor.h"

namespace shardwise {

/// One tensor has a dtype for each of three roles.
struct DTypes {
  /// The optimizer updates the weight in this dtype.
  DType storage = DType::kFloat32;
  /// The model computes with it, and it is all-gathered, in this dtype.
  DType compute = DType::kFloat32;
  /// Its gradient arrives and travels in this dtype. Sums are fp32 whatever it is.
  DType grad = DType::kFloat32;

  static DTypes of(DType weight) {
    return {weight == DType::kByte ? weight : DType::kFloat32, weight, weight};
  }

  [[nodiscard]] bool has_master() const { return storage != compute; }
  auto operator<=>(const DTypes&) const = default;
};

}  // namespace shardwise
