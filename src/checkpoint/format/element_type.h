#pragma once

#include <cstdint>
#include <string_view>

#include "layout/shape.h"
#include "shardwise/tensor.h"

namespace shardwise::checkpoint {

/// Files know more dtypes than the engine computes with.
struct ElementType {
  /// PyTorch and NumPy use this name.
  std::string_view name;
  /// Safetensors uses this code. If it has none, the elements are stored as bytes.
  std::string_view code;
  std::int64_t bytes = 1;

  /// These throw InvalidInput if there is none.
  static const ElementType& named(std::string_view name);
  static const ElementType& with_code(std::string_view code);

  static const ElementType& of(DType dtype);
};

/// Throws InvalidInput for a shape beyond the format's limits, so no size can overflow afterwards.
std::int64_t element_count(const Shape& shape);

}  // namespace shardwise::checkpoint
