#pragma once

#include <cstdint>
#include <functional>
#include <numeric>
#include <span>
#include <vector>

namespace shardwise {

using Shape = std::vector<std::int64_t>;

inline std::int64_t size_of(std::span<const std::int64_t> shape) {
  return std::reduce(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies<>());
}

}  // namespace shardwise
