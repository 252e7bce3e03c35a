// The exchange between shard groups at 16 and 8 bits, one element after the other, in one process.
// It shares no code with the engine, and knows nothing of buckets or ranks.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <vector>

#include "support/numbers.h"

namespace shardwise::test {

using Floats = std::vector<float>;

inline Floats floats_of(const TensorView& tensor) {
  const Values values = values_of(tensor);
  return {values.begin(), values.end()};
}

/// Returns what arrives of `values` at 8 bits, and updates `errors`.
inline Floats through_8_bits(const Floats& values, Floats& errors) {
  Floats sent(values.size());
  for (std::size_t begin = 0; begin < values.size(); begin += 128) {
    const std::size_t end = std::min(begin + 128, values.size());
    bool is_zero = true;
    double most = 0;
    for (std::size_t i = begin; i < end; ++i) {
      is_zero = is_zero && values[i] == 0;
      const float due = values[i] + errors[i];
      most = std::isnan(due) ? INFINITY : std::max<double>(most, std::abs(due));
    }
    std::uint16_t bits = encode(most, DType::kBFloat16);
    if (decode(bits, DType::kBFloat16) < most) ++bits;
    const auto scale = static_cast<float>(decode(bits, DType::kBFloat16));
    for (std::size_t i = begin; i < end && !is_zero; ++i) {
      if (std::isinf(scale)) {
        sent[i] = std::numeric_limits<float>::quiet_NaN();
        continue;
      }
      const float due = values[i] + errors[i];
      if (scale > 0) sent[i] = scale * (std::nearbyint(127 * (due / scale)) / 127);
      errors[i] = due - sent[i];
    }
  }
  return sent;
}

/// This is the exchange of one tensor.
class RoundedExchange {
 public:
  RoundedExchange(int bits, int groups, std::size_t size)
      : bits_(bits), worker_errors_(groups, Floats(size)), server_errors_(size) {}

  /// Takes each group's sum, and returns the total that all groups get.
  Floats operator()(const std::vector<Floats>& sums) {
    Floats total(server_errors_.size());
    for (std::size_t group = 0; group < sums.size(); ++group) {
      const Floats sent = send(sums[group], worker_errors_[group]);
      for (std::size_t i = 0; i < total.size(); ++i) total[i] += sent[i];
    }
    return send(total, server_errors_);
  }

 private:
  Floats send(Floats values, Floats& errors) const {
    if (bits_ == 8) return through_8_bits(values, errors);
    for (float& value : values) {
      value = static_cast<float>(decode(encode(value, DType::kBFloat16), DType::kBFloat16));
    }
    return values;
  }

  int bits_;
  std::vector<Floats> worker_errors_;
  Floats server_errors_;
};

}  // namespace shardwise::test
