// How masters and state are kept in fewer than 32 bits. Rules know nothing of this: a kernel
// decodes some elements, runs the rule on them in fp32, and encodes what it has left.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace shardwise {

enum class Encoding : std::uint8_t {
  kFloat32,
  kBFloat16,
  /// These have a byte for each element, and after all of those a byte for each group's scale.
  kSigned8,
  kSquare8,
  /// The master is its bf16 weight and one more byte, or the weight alone.
  kMaster24,
  kMaster16,
};

/// This many elements, counted from their tensor's start, share a scale.
inline constexpr std::int64_t kScaleGroup = 32;

/// Only a rule's first arrays, its moments, are ever compact.
inline constexpr std::size_t kMaxCompact = 3;

constexpr bool has_scales(Encoding encoding) {
  return encoding == Encoding::kSigned8 || encoding == Encoding::kSquare8;
}

/// Returns the bytes of one element, without its share of a scale.
constexpr std::int64_t code_size(Encoding encoding) {
  if (encoding == Encoding::kFloat32) return 4;
  if (encoding == Encoding::kBFloat16) return 2;
  return encoding == Encoding::kMaster16 ? 0 : 1;
}

/// `size` is a whole number of groups.
constexpr std::int64_t encoded_bytes(Encoding encoding, std::int64_t size) {
  return size * code_size(encoding) + (has_scales(encoding) ? size / kScaleGroup : 0);
}

/// AMSGrad's maximum stays fp32, since noise would ratchet it up, and so do slow weights.
constexpr Encoding state_encoding(std::string_view array, int bits) {
  const bool is_square = array == "exp_avg_sq" || array == "sum";
  const bool is_signed = array == "exp_avg" || array == "momentum_buffer";
  if (bits == 32 || !(is_square || is_signed)) return Encoding::kFloat32;
  if (bits == 16) return Encoding::kBFloat16;
  return is_square ? Encoding::kSquare8 : Encoding::kSigned8;
}

constexpr Encoding master_encoding(int bits) {
  if (bits == 32) return Encoding::kFloat32;
  return bits == 24 ? Encoding::kMaster24 : Encoding::kMaster16;
}

/// This points into an encoded array, at the start of a group. With kFloat32 it stands for none.
struct Codes {
  Encoding encoding = Encoding::kFloat32;
  void* codes = nullptr;
  std::uint8_t* scales = nullptr;

  /// `memory` holds an array of `size` elements.
  static Codes in(void* memory, Encoding encoding, std::int64_t size) {
    void* scales = has_scales(encoding) ? static_cast<std::byte*>(memory) + size : nullptr;
    return {encoding, memory, static_cast<std::uint8_t*>(scales)};
  }

  constexpr explicit operator bool() const { return encoding != Encoding::kFloat32; }

  [[nodiscard]] Codes after(std::int64_t elements) const {
    return {encoding,
            codes == nullptr ? nullptr
                             : static_cast<std::byte*>(codes) + elements * code_size(encoding),
            scales == nullptr ? nullptr : scales + elements / kScaleGroup};
  }
};

/// These are the arrays of a span that are not fp32. Their memory reaches to the end of a group.
struct CompactArrays {
  Codes master = {};
  std::array<Codes, kMaxCompact> state = {};
  /// With an element's index in its tensor, this gives the noise that it is rounded with.
  std::uint32_t key = 0;
  /// measure() keeps no compact state, so that it is rounded once, after both of its uses. It must
  /// then run again before apply().
  bool repeats_measure = false;

  [[nodiscard]] bool has_state() const { return state[0] || state[1] || state[2]; }
  [[nodiscard]] bool any() const { return master || has_state(); }

  [[nodiscard]] CompactArrays after(std::int64_t elements) const {
    return {master.after(elements),
            {state[0].after(elements), state[1].after(elements), state[2].after(elements)},
            key,
            repeats_measure};
  }
};

}  // namespace shardwise
