// This is backend/compact/codec.h in vectors, with the same bits. The file is included once per
// instruction set.
#if defined(SHARDWISE_CODEC_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDWISE_CODEC_INL_H
#undef SHARDWISE_CODEC_INL_H
#else
#define SHARDWISE_CODEC_INL_H
#endif

#include <hwy/highway.h>

#include <array>

#include "backend/compact/codec.h"
#include "backend/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardwise::cpu::HWY_NAMESPACE {

using codec::Word;
using Bytes = hn::Rebind<std::uint8_t, Floats>;
using SignedBytes = hn::Rebind<std::int8_t, Floats>;
using IntVector = hn::Vec<Ints>;

HWY_INLINE WordVector bits_of(FloatVector value) { return hn::BitCast(Words(), value); }
HWY_INLINE FloatVector float_of(WordVector bits) { return hn::BitCast(Floats(), bits); }
HWY_INLINE IntVector as_ints(WordVector bits) { return hn::BitCast(Ints(), bits); }

HWY_INLINE WordVector load_signed(const void* bytes) {
  const auto narrow = hn::LoadU(SignedBytes(), static_cast<const std::int8_t*>(bytes));
  return hn::BitCast(Words(), hn::PromoteTo(Ints(), narrow));
}

/// Returns the `kBits` highest bits of the noise, for the vector `at` this position in its group.
template <int kBits>
HWY_INLINE WordVector noise_at(Word of_group, std::int64_t at) {
  static constexpr auto kSteps = [] {
    std::array<Word, kScaleGroup> steps{};
    for (Word i = 0; i < kScaleGroup; ++i) steps[i] = codec::noise_at(0, i);
    return steps;
  }();
  return hn::ShiftRight<32 - kBits>(hn::Add(word(of_group), hn::LoadU(Words(), &kSteps[at])));
}

template <int kBits>
HWY_INLINE WordVector with_noise(FloatVector value, Word of_group, std::int64_t at) {
  return hn::IfThenElse(hn::RebindMask(Words(), hn::IsNaN(value)), word(codec::kNan),
                        hn::Add(bits_of(value), noise_at<kBits>(of_group, at)));
}

// Each of the functions below does one group.

HWY_INLINE void decode_bf16(const std::uint16_t* codes, float* values) {
  for (std::int64_t at = 0; at < kScaleGroup; at += kWidth) {
    hn::Store(BFloat16::widen(hn::LoadU(Halves(), codes + at)), Floats(), values + at);
  }
}

HWY_INLINE void encode_bf16(const float* values, Word noise, std::uint16_t* codes) {
  for (std::int64_t at = 0; at < kScaleGroup; at += kWidth) {
    const WordVector bits = with_noise<16>(hn::Load(Floats(), values + at), noise, at);
    hn::StoreU(low_halves(hn::ShiftRight<16>(bits)), Halves(), codes + at);
  }
}

HWY_INLINE void decode_master24(const std::uint16_t* weights, const std::uint8_t* rests,
                                float* values) {
  for (std::int64_t at = 0; at < kScaleGroup; at += kWidth) {
    const FloatVector weight = BFloat16::widen(hn::LoadU(Halves(), weights + at));
    const FloatVector master =
        float_of(hn::Add(bits_of(weight), hn::ShiftLeft<8>(load_signed(rests + at))));
    const auto is_normal = hn::Ge(hn::Abs(master), hn::Set(Floats(), codec::kLeastNormal));
    hn::Store(hn::IfThenElse(is_normal, master, weight), Floats(), values + at);
  }
}

HWY_INLINE void encode_master24(const float* values, Word noise, std::uint16_t* weights,
                                std::uint8_t* rests) {
  for (std::int64_t at = 0; at < kScaleGroup; at += kWidth) {
    const WordVector bits = with_noise<8>(hn::Load(Floats(), values + at), noise, at);
    hn::StoreU(low_halves(hn::ShiftRight<16>(hn::Add(bits, word(0x8000)))), Halves(), weights + at);
    hn::StoreU(hn::TruncateTo(Bytes(), hn::ShiftRight<8>(bits)), Bytes(), rests + at);
  }
}

template <bool kIsSigned>
HWY_INLINE void decode_float8(const std::uint8_t* codes, Word scale, float* values) {
  constexpr int kDropped = codec::Float8<kIsSigned>::kDropped;
  const WordVector base = word(scale << 23);
  for (std::int64_t at = 0; at < kScaleGroup; at += kWidth) {
    WordVector steps = kIsSigned ? load_signed(codes + at)
                                 : hn::PromoteTo(Words(), hn::LoadU(Bytes(), codes + at));
    WordVector from = base;
    if constexpr (kIsSigned) {
      from = hn::Or(base, hn::And(steps, word(~codec::kMagnitude)));
      steps = hn::And(steps, word(0x7F));
    }
    const FloatVector shifted = float_of(hn::Add(from, hn::ShiftLeft<kDropped>(steps)));
    hn::Store(hn::Sub(shifted, float_of(from)), Floats(), values + at);
  }
}

template <bool kIsSigned>
HWY_INLINE Word scale_of_group(const float* values) {
  IntVector largest = hn::Zero(Ints());
  for (std::int64_t at = 0; at < kScaleGroup; at += kWidth) {
    largest = hn::Max(largest, as_ints(bits_of(hn::Abs(hn::Load(Floats(), values + at)))));
  }
  return codec::Float8<kIsSigned>::scale(hn::GetLane(hn::MaxOfLanes(Ints(), largest)));
}

template <bool kIsSigned>
HWY_INLINE void encode_float8(const float* values, Word scale, Word noise, std::uint8_t* codes) {
  constexpr int kDropped = codec::Float8<kIsSigned>::kDropped;
  const WordVector base = word(scale << 23);
  for (std::int64_t at = 0; at < kScaleGroup; at += kWidth) {
    const FloatVector value = hn::Load(Floats(), values + at);
    const FloatVector size = hn::Abs(value);
    const WordVector shifted = hn::Sub(bits_of(hn::Add(size, float_of(base))), base);
    WordVector code = hn::ShiftRight<kDropped>(hn::Add(shifted, noise_at<kDropped>(noise, at)));
    code = kIsSigned ? hn::Or(code, hn::ShiftRight<24>(hn::Xor(bits_of(value), bits_of(size))))
                     : hn::Max(code, hn::Min(bits_of(size), word(1)));
    hn::StoreU(hn::TruncateTo(Bytes(), code), Bytes(), codes + at);
  }
}

}  // namespace shardwise::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
