#pragma once

#include <span>
#include <string>
#include <string_view>

#include "backend/compact/encoding.h"
#include "shardwise/options.h"

namespace shardwise {

/// These are Options::state_bits and Options::master_bits.
struct Bits {
  int state = 32;
  int master = 32;

  /// Throws InvalidInput, with what to use, for numbers that cannot be honoured.
  static Bits resolve(const Options& options, std::span<const Parameter> parameters);

  /// Throws InvalidInput unless both are 32, which is all that this optimizer can have.
  void require_all_32(std::string_view optimizer) const;

  /// Only a bf16 weight is the first half of its master.
  [[nodiscard]] Encoding master_of(DType weight) const {
    return master_encoding(weight == DType::kBFloat16 ? master : 32);
  }

  /// Returns what the plan says of them, which is nothing if both are 32.
  [[nodiscard]] std::string describe() const;
};

}  // namespace shardwise
