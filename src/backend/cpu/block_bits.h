#pragma once

#include <array>
#include <atomic>
#include <bit>
#include <cstdint>
#include <cstring>

#include "backend/backend.h"
#include "layout/layout.h"

namespace shardwise::cpu {

static_assert(std::endian::native == std::endian::little);

/// This holds one block's sign bits on their way between SIMD vectors and a message.
class BlockBits {
 public:
  static BlockBits load(const Signs& signs, Range block) {
    BlockBits bits;
    const auto* bytes = static_cast<const std::uint8_t*>(signs.bits.data);
    const std::int64_t first = signs.first + block.begin;
    if (first % 8 == 0) {
      std::memcpy(bits.words_.data(), bytes + first / 8, (block.size + 7) / 8);
      return bits;
    }
    for (std::int64_t i = 0; i < block.size; ++i) {
      bits.put(i, bytes[(first + i) / 8] >> (first + i) % 8 & 1);
    }
    return bits;
  }

  void store(const Signs& signs, Range block) const {
    auto* bytes = static_cast<std::uint8_t*>(signs.bits.data);
    const std::int64_t first = signs.first + block.begin;
    const std::int64_t whole_bytes = first % 8 == 0 ? block.size / 8 : 0;
    std::memcpy(bytes + first / 8, words_.data(), whole_bytes);
    // The other bits of these bytes may be another thread's.
    for (std::int64_t i = 8 * whole_bytes; i < block.size; ++i) {
      const std::atomic_ref byte(bytes[(first + i) / 8]);
      const auto bit = static_cast<std::uint8_t>(1 << (first + i) % 8);
      if ((from(i) & 1) != 0) {
        byte.fetch_or(bit, std::memory_order_relaxed);
      } else {
        byte.fetch_and(~bit, std::memory_order_relaxed);
      }
    }
  }

  // A vector's bits never straddle two words.
  void put(std::int64_t at, std::uint64_t lanes) { words_[at / 64] |= lanes << at % 64; }
  [[nodiscard]] std::uint64_t from(std::int64_t at) const { return words_[at / 64] >> at % 64; }

 private:
  std::array<std::uint64_t, kBlock / 64> words_{};
};

}  // namespace shardwise::cpu
