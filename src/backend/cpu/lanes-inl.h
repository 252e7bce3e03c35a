// The number type that rules compute with on the CPU, and its loads and stores in every dtype.
// Highway includes this file once per instruction set, hence the toggling guard.
#if defined(SHARDWISE_LANES_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDWISE_LANES_INL_H
#undef SHARDWISE_LANES_INL_H
#else
#define SHARDWISE_LANES_INL_H
#endif

#include <hwy/highway.h>

#include <array>
#include <cstdint>
#include <cstring>

#include "shardwise/tensor.h"

HWY_BEFORE_NAMESPACE();
namespace shardwise::cpu::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

/// Sums keep this many partial sums on every instruction set, so that all of them round alike.
inline constexpr std::int64_t kSumLanes = 16;

using Floats = hn::CappedTag<float, kSumLanes>;
using Words = hn::RebindToUnsigned<Floats>;
using Ints = hn::RebindToSigned<Floats>;
using Halves = hn::Rebind<std::uint16_t, Floats>;
using FloatVector = hn::Vec<Floats>;
using WordVector = hn::Vec<Words>;
using HalfVector = hn::Vec<Halves>;

inline constexpr std::int64_t kWidth = hn::MaxLanes(Floats());

// None of this is force-inlined: a rule's maths calls it, and is itself compiled for the baseline
// instruction set until it has been inlined into a kernel.
struct Lanes {
  FloatVector raw;

  explicit Lanes(FloatVector vector) : raw(vector) {}
  Lanes(float value) : raw(hn::Set(Floats(), value)) {}  // NOLINT(google-explicit-constructor)
};

inline Lanes operator+(const Lanes& a, const Lanes& b) { return Lanes(hn::Add(a.raw, b.raw)); }
inline Lanes operator-(const Lanes& a, const Lanes& b) { return Lanes(hn::Sub(a.raw, b.raw)); }
inline Lanes operator*(const Lanes& a, const Lanes& b) { return Lanes(hn::Mul(a.raw, b.raw)); }
inline Lanes operator/(const Lanes& a, const Lanes& b) { return Lanes(hn::Div(a.raw, b.raw)); }
inline Lanes sqrt(const Lanes& a) { return Lanes(hn::Sqrt(a.raw)); }
inline Lanes min(const Lanes& a, const Lanes& b) { return Lanes(hn::Min(a.raw, b.raw)); }
inline Lanes max(const Lanes& a, const Lanes& b) { return Lanes(hn::Max(a.raw, b.raw)); }

/// Min and Max differ among instruction sets in what they do with NaN, which must stay here.
inline Lanes clamp(const Lanes& a, const Lanes& low, const Lanes& high) {
  const FloatVector raised = hn::IfThenElse(hn::Lt(a.raw, low.raw), low.raw, a.raw);
  return Lanes(hn::IfThenElse(hn::Gt(raised, high.raw), high.raw, raised));
}

inline Lanes sign(const Lanes& a) {
  const Floats f;
  const auto positive = hn::IfThenElseZero(hn::Gt(a.raw, hn::Zero(f)), hn::Set(f, 1));
  return Lanes(hn::IfThenElse(hn::Lt(a.raw, hn::Zero(f)), hn::Set(f, -1), positive));
}

/// A short last vector goes through a padded copy, and so through the same arithmetic as the rest.
template <class Tag>
HWY_INLINE hn::Vec<Tag> load_first(Tag tag, const hn::TFromD<Tag>* from, std::int64_t count) {
  if (HWY_LIKELY(count == kWidth)) return hn::LoadU(tag, from);
  std::array<hn::TFromD<Tag>, kWidth> padded{};
  std::memcpy(padded.data(), from, count * sizeof(*from));
  return hn::LoadU(tag, padded.data());
}

template <class Tag>
HWY_INLINE void store_first(hn::Vec<Tag> vector, Tag tag, hn::TFromD<Tag>* to, std::int64_t count) {
  if (HWY_LIKELY(count == kWidth)) return hn::StoreU(vector, tag, to);
  std::array<hn::TFromD<Tag>, kWidth> padded{};
  hn::StoreU(vector, tag, padded.data());
  std::memcpy(to, padded.data(), count * sizeof(*to));
}

HWY_INLINE WordVector word(std::uint32_t value) { return hn::Set(Words(), value); }

HWY_INLINE HalfVector low_halves(WordVector words) { return hn::TruncateTo(Halves(), words); }

/// Drops the low `kBits` bits, rounding to nearest even.
template <int kBits>
HWY_INLINE WordVector round_off(WordVector bits) {
  const WordVector odd = hn::And(hn::ShiftRight<kBits>(bits), word(1));
  return hn::ShiftRight<kBits>(hn::Add(bits, hn::Add(word((1U << (kBits - 1)) - 1), odd)));
}

// Highway's own conversions to bf16, and its software ones to fp16, truncate.
struct BFloat16 {
  static HWY_INLINE FloatVector widen(HalfVector bits) {
    return hn::BitCast(Floats(), hn::ShiftLeft<16>(hn::PromoteTo(Words(), bits)));
  }

  static HWY_INLINE HalfVector narrow(FloatVector value) { return low_halves(bits_of(value)); }

  /// As widen(narrow(value)), but nothing moves between lanes.
  static HWY_INLINE FloatVector round(FloatVector value) {
    return hn::BitCast(Floats(), hn::ShiftLeft<16>(bits_of(value)));
  }

 private:
  static HWY_INLINE WordVector bits_of(FloatVector value) {
    const auto is_nan = hn::RebindMask(Words(), hn::IsNaN(value));
    return hn::IfThenElse(is_nan, word(0x7FC0), round_off<16>(hn::BitCast(Words(), value)));
  }
};

#if (HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX2) || \
    (HWY_ARCH_ARM_A64 && HWY_TARGET == HWY_NEON && HWY_MAJOR == 1 && HWY_MINOR == 0)
struct Float16 {
  using Native = hn::Rebind<hwy::float16_t, Floats>;

  static HWY_INLINE FloatVector widen(HalfVector bits) {
    return hn::PromoteTo(Floats(), hn::BitCast(Native(), bits));
  }

  static HWY_INLINE HalfVector narrow(FloatVector value) {
    return hn::BitCast(Halves(), hn::DemoteTo(Native(), value));
  }
};
#else
struct Float16 {
  /// The difference between the two formats' exponent biases, in fp32's exponent field.
  static constexpr std::uint32_t kRebias = (127 - 15) << 23;

  static HWY_INLINE FloatVector widen(HalfVector bits) {
    const Floats f;
    const WordVector all = hn::PromoteTo(Words(), bits);
    const WordVector size = hn::And(all, word(0x7FFF));
    const FloatVector count = hn::ConvertTo(f, hn::BitCast(Ints(), size));
    const WordVector normal = hn::Add(hn::ShiftLeft<13>(size), word(kRebias));
    FloatVector value = hn::BitCast(f, normal);
    value = hn::IfThenElse(hn::Lt(count, hn::Set(f, 0x400)), hn::Mul(count, hn::Set(f, 0x1p-24F)),
                           value);
    value = hn::IfThenElse(hn::Ge(count, hn::Set(f, 0x7C00)),
                           hn::BitCast(f, hn::Or(normal, word(0x7F800000))), value);
    return hn::Or(value, hn::BitCast(f, hn::ShiftLeft<16>(hn::Xor(all, size))));
  }

  static HWY_INLINE HalfVector narrow(FloatVector value) {
    const Floats f;
    const Words w;
    const FloatVector size = hn::Abs(value);
    WordVector bits = round_off<13>(hn::Sub(hn::BitCast(w, size), word(kRebias)));
    // The floats just above 0.5 are as far apart as fp16's subnormals, so this addition rounds.
    const FloatVector half = hn::Set(f, 0.5F);
    const WordVector subnormal = hn::Sub(hn::BitCast(w, hn::Add(size, half)), hn::BitCast(w, half));
    bits = hn::IfThenElse(hn::RebindMask(w, hn::Lt(size, hn::Set(f, 0x1p-14F))), subnormal, bits);
    bits = hn::IfThenElse(hn::RebindMask(w, hn::Ge(size, hn::Set(f, 65536))), word(0x7C00), bits);
    bits = hn::IfThenElse(hn::RebindMask(w, hn::IsNaN(value)), word(0x7E00), bits);
    const WordVector negative = hn::And(hn::ShiftRight<16>(hn::BitCast(w, value)), word(0x8000));
    return low_halves(hn::Or(bits, negative));
  }
};
#endif

HWY_INLINE FloatVector widen(HalfVector bits, DType dtype) {
  return dtype == DType::kBFloat16 ? BFloat16::widen(bits) : Float16::widen(bits);
}

HWY_INLINE HalfVector narrow(FloatVector value, DType dtype) {
  return dtype == DType::kBFloat16 ? BFloat16::narrow(value) : Float16::narrow(value);
}

HWY_INLINE FloatVector round_to(FloatVector value, DType dtype) {
  return dtype == DType::kBFloat16 ? BFloat16::round(value)
                                   : Float16::widen(Float16::narrow(value));
}

/// A rule's long chain of arithmetic keeps the CPU from issuing its next loads in time. Fetching
/// from much further ahead is slower than not at all.
HWY_INLINE void prefetch_after(const void* array, std::int64_t at, std::int64_t item) {
  constexpr std::int64_t kAhead = 64;
  __builtin_prefetch(static_cast<const std::byte*>(array) + (at + kAhead) * item);
}

/// An array in any floating dtype, read and written as fp32. The branch on the dtype goes the same
/// way for a whole kernel, and so costs little next to the wait for memory.
struct Array {
  void* data;
  DType dtype;

  static HWY_INLINE Array of(const TensorView& view) { return {view.data, view.dtype}; }

  [[nodiscard]] HWY_INLINE FloatVector load(std::int64_t at, std::int64_t count) const {
    if (dtype == DType::kFloat32) {
      return load_first(Floats(), static_cast<float*>(data) + at, count);
    }
    return widen(load_first(Halves(), static_cast<std::uint16_t*>(data) + at, count), dtype);
  }

  HWY_INLINE void prefetch(std::int64_t at) const { prefetch_after(data, at, item_size(dtype)); }

  HWY_INLINE void store(FloatVector value, std::int64_t at, std::int64_t count) const {
    if (dtype == DType::kFloat32) {
      return store_first(value, Floats(), static_cast<float*>(data) + at, count);
    }
    store_first(narrow(value, dtype), Halves(), static_cast<std::uint16_t*>(data) + at, count);
  }
};

}  // namespace shardwise::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
