// Compact arrays are decoded a tile at a time, into memory that stays in the first cache, where the
// ordinary kernels run on them. So main memory is passed once, and no rule is compiled again.
#include "backend/cpu/compact_kernels.h"

#include <algorithm>
#include <array>

#include "backend/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/compact_kernels.cpp"
#include <hwy/foreach_target.h>  // Compiles this file again for each instruction set.
#include <hwy/highway.h>

#include "backend/cpu/codec-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardwise::cpu::HWY_NAMESPACE {

constexpr std::int64_t kTileSize = 8 * kBlock;
constexpr std::int64_t kGroups = kTileSize / kScaleGroup;

struct alignas(64) Values : std::array<float, kTileSize> {};

/// This has a word for each group of a tile.
using ByGroup = std::array<Word, kGroups>;

/// Calls `work(group, its first element)`.
template <class Work>
HWY_INLINE void for_each_group(std::int64_t size, const Work& work) {
  for (std::int64_t group = 0; group * kScaleGroup < size; ++group)
    work(group, group * kScaleGroup);
}

HWY_FLATTEN HWY_NOINLINE void decode_array(Codes from, const std::uint16_t* halves,
                                           std::int64_t size, float* values) {
  const auto* bytes = static_cast<const std::uint8_t*>(from.codes);
  if (from.encoding == Encoding::kSigned8) {
    for_each_group(size, [&](auto group, auto at) HWY_ATTR {
      decode_float8<true>(bytes + at, from.scales[group], values + at);
    });
  } else if (from.encoding == Encoding::kSquare8) {
    for_each_group(size, [&](auto group, auto at) HWY_ATTR {
      decode_float8<false>(bytes + at, from.scales[group], values + at);
    });
  } else if (from.encoding == Encoding::kMaster24) {
    for_each_group(size, [&](auto, auto at)
                             HWY_ATTR { decode_master24(halves + at, bytes + at, values + at); });
  } else {
    for_each_group(size, [&](auto, auto at) HWY_ATTR { decode_bf16(halves + at, values + at); });
  }
}

template <bool kIsSigned>
HWY_INLINE void encode_with_scales(const float* values, const ByGroup& noise, std::int64_t size,
                                   Codes to) {
  // The scales come first, so that no group waits for its own.
  for_each_group(size, [&](auto group, auto at)
                           HWY_ATTR { to.scales[group] = scale_of_group<kIsSigned>(values + at); });
  for_each_group(size, [&](auto group, auto at) HWY_ATTR {
    encode_float8<kIsSigned>(values + at, to.scales[group], noise[group],
                             static_cast<std::uint8_t*>(to.codes) + at);
  });
}

HWY_FLATTEN HWY_NOINLINE void encode_array(const float* values, const ByGroup& noise,
                                           std::int64_t size, Codes to, std::uint16_t* halves) {
  if (to.encoding == Encoding::kSigned8) {
    encode_with_scales<true>(values, noise, size, to);
  } else if (to.encoding == Encoding::kSquare8) {
    encode_with_scales<false>(values, noise, size, to);
  } else if (to.encoding == Encoding::kMaster24) {
    for_each_group(size, [&](auto group, auto at) HWY_ATTR {
      encode_master24(values + at, noise[group], halves + at,
                      static_cast<std::uint8_t*>(to.codes) + at);
    });
  } else {
    for_each_group(size, [&](auto group, auto at)
                             HWY_ATTR { encode_bf16(values + at, noise[group], halves + at); });
  }
}

/// This is a part of a span, in the form that the ordinary kernels take. Compact arrays are worked
/// on in whole groups. What follows a tensor's end in them is zero, and stays so.
class Tile {
 public:
  explicit Tile(const UpdateSpan& span) : whole_(span), plain_(span) {
    if (span.compact.master) plain_.weight = TensorView::of(master_);
  }

  [[nodiscard]] const UpdateSpan& plain() const { return plain_; }
  [[nodiscard]] Range range() const { return {0, size_}; }

  void decode(Range range) {
    at_ = range.begin;
    size_ = range.size;
    compact_ = whole_.compact.after(at_);
    plain_.gradient.data = moved(whole_.gradient);
    plain_.master = moved(whole_.master);
    std::ranges::transform(whole_.state, plain_.state.begin(), [&](float* s) { return moved(s); });
    if (compact_.master) {
      if (is_ragged()) std::copy_n(weights(), size_, padded_weights_.data());
      decode_array(compact_.master, weights_in_groups(), size_, master_.data());
    } else {
      plain_.weight.data = moved(whole_.weight);
    }
    for (std::size_t i = 0; i < kMaxCompact; ++i) {
      const Codes& from = compact_.state[i];
      if (!from) continue;
      plain_.state[i] = state_[i].data();
      decode_array(from, static_cast<std::uint16_t*>(from.codes), size_, state_[i].data());
    }
  }

  void encode() {
    prefetch(plain_.gradient.data, item_size(plain_.gradient.dtype));
    if (compact_.master) {
      prefetch(weights(), item_size(DType::kBFloat16));
      prefetch(compact_.master.codes, 1);
      encode_array(master_.data(), noise(codec::kMaster), size_, compact_.master,
                   weights_in_groups());
      if (is_ragged()) std::copy_n(padded_weights_.data(), size_, weights());
    }
    for (std::size_t i = 0; i < kMaxCompact; ++i) {
      const Codes& to = compact_.state[i];
      if (!to) continue;
      prefetch(to.codes, code_size(to.encoding));
      encode_array(state_[i].data(), noise(i), size_, to, static_cast<std::uint16_t*>(to.codes));
    }
  }

 private:
  [[nodiscard]] ByGroup noise(std::size_t array) const {
    const auto first = static_cast<Word>((whole_.begin + at_) / kScaleGroup);
    ByGroup all;
    for (Word i = 0; i < kGroups; ++i)
      all[i] = codec::noise_of_group(compact_.key, first + i, array);
    return all;
  }

  /// Has the next tile's part of an array fetched while this one is encoded.
  void prefetch(const void* array, std::int64_t item) const {
    constexpr std::int64_t kLine = 64;
    if (array == nullptr || at_ + 2 * kTileSize > whole_.weight.size) return;
    const auto* next = static_cast<const std::byte*>(array) + kTileSize * item;
    for (std::int64_t at = 0; at < kTileSize * item; at += kLine) __builtin_prefetch(next + at);
  }

  [[nodiscard]] float* moved(float* array) const {
    return array == nullptr ? nullptr : array + at_;
  }
  [[nodiscard]] void* moved(const TensorView& view) const {
    auto* bytes = static_cast<std::byte*>(view.data);
    return bytes == nullptr ? nullptr : bytes + at_ * item_size(view.dtype);
  }

  /// The weights are the model's own memory, which ends with the tensor.
  [[nodiscard]] bool is_ragged() const { return size_ % kScaleGroup != 0; }
  [[nodiscard]] std::uint16_t* weights() const {
    return static_cast<std::uint16_t*>(moved(whole_.weight));
  }
  std::uint16_t* weights_in_groups() { return is_ragged() ? padded_weights_.data() : weights(); }

  Values master_ = {};
  std::array<Values, kMaxCompact> state_ = {};
  std::array<std::uint16_t, kTileSize> padded_weights_ = {};
  const UpdateSpan& whole_;
  UpdateSpan plain_;
  CompactArrays compact_;
  std::int64_t at_ = 0;
  std::int64_t size_ = 0;
};

/// With `sums` this measures, and without it applies.
void run_on_tiles(const UpdateSpan& span, Range range, NormSums* sums) {
  const Kernels plain = kernels();
  Tile tile(span);
  NormSums known;
  const std::int64_t end = range.begin + range.size;
  for (std::int64_t at = range.begin; at < end; at += kTileSize) {
    tile.decode({at, std::min(kTileSize, end - at)});
    if (sums != nullptr) {
      plain.measure(tile.plain(), tile.range(), *sums);
      continue;
    }
    if (span.compact.repeats_measure) plain.measure(tile.plain(), tile.range(), known);
    plain.apply(tile.plain(), tile.range());
    tile.encode();
  }
}

}  // namespace shardwise::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardwise::cpu {

HWY_EXPORT(run_on_tiles);

void measure_compact(const UpdateSpan& span, Range range, NormSums& sums) {
  HWY_DYNAMIC_DISPATCH(run_on_tiles)(span, range, &sums);
}

void apply_compact(const UpdateSpan& span, Range range) {
  HWY_DYNAMIC_DISPATCH(run_on_tiles)(span, range, nullptr);
}

}  // namespace shardwise::cpu
#endif
