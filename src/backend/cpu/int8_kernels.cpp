#include "backend/cpu/int8_kernels.h"

#include <algorithm>
#include <bit>
#include <cstring>

#include "backend/block_scale.h"
#include "backend/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/int8_kernels.cpp"
#include <hwy/foreach_target.h>  // Compiles this file again for each instruction set.
#include <hwy/highway.h>

#include "backend/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardwise::cpu::HWY_NAMESPACE {
namespace {

using Codes = hn::Rebind<std::int8_t, Floats>;

/// These bits are ordered as the magnitudes are, with NaN above all.
HWY_INLINE hn::Vec<Ints> magnitude_bits(FloatVector value) {
  return hn::BitCast(Ints(), hn::And(hn::BitCast(Words(), value), word(0x7FFFFFFF)));
}

HWY_INLINE std::int32_t largest(hn::Vec<Ints> lanes) {
  return hn::GetLane(hn::MaxOfLanes(Ints(), lanes));
}

/// Returns the block's scale.
HWY_INLINE std::uint16_t encode_block(const float* values, float* errors, std::int8_t* codes,
                                      std::int64_t size) {
  const Floats f;
  HWY_ALIGN std::array<float, kBlock> due;
  auto most_given = hn::Zero(Ints());
  auto most_due = hn::Zero(Ints());
  for (std::int64_t at = 0; at < size; at += kWidth) {
    const std::int64_t count = std::min(kWidth, size - at);
    const FloatVector given = load_first(f, values + at, count);
    const FloatVector sum = hn::Add(given, load_first(f, errors + at, count));
    most_given = hn::Max(most_given, magnitude_bits(given));
    most_due = hn::Max(most_due, magnitude_bits(sum));
    hn::Store(sum, f, &due[at]);
  }
  const bool is_unused = largest(most_given) == 0;
  const std::uint16_t bits =
      is_unused ? 0 : block_scale::needed_for(std::bit_cast<float>(largest(most_due)));
  if (bits == 0 || bits == block_scale::kNotFinite) {
    std::memset(codes, 0, size);
    // Here the values and their errors have cancelled.
    if (bits == 0 && !is_unused) std::fill_n(errors, size, 0.0F);
    return bits;
  }
  const float scale = block_scale::value_of(bits);
  for (std::int64_t at = 0; at < size; at += kWidth) {
    const std::int64_t count = std::min(kWidth, size - at);
    const Lanes sum(hn::Load(f, &due[at]));
    const auto code = hn::ConvertTo(Ints(), hn::Round((block_scale::kLevels * (sum / scale)).raw));
    const Lanes sent = block_scale::decode(Lanes(hn::ConvertTo(f, code)), scale);
    store_first(hn::DemoteTo(Codes(), code), Codes(), codes + at, count);
    store_first((sum - sent).raw, f, errors + at, count);
  }
  return bits;
}

HWY_INLINE FloatVector load_decoded(const Int8Blocks& blocks, std::int64_t at, std::int64_t count) {
  const auto codes = load_first(Codes(), static_cast<std::int8_t*>(blocks.codes.data) + at, count);
  const std::uint16_t scale = static_cast<std::uint16_t*>(blocks.scales.data)[at / kBlock];
  const Lanes code(hn::ConvertTo(Floats(), hn::PromoteTo(Ints(), codes)));
  return block_scale::decode(code, block_scale::value_of(scale)).raw;
}

}  // namespace

HWY_FLATTEN void encode_int8_kernel(const Int8Encode& job, Range range) {
  const std::int64_t end = range.begin + range.size;
  for (std::int64_t at = range.begin; at < end; at += kBlock) {
    static_cast<std::uint16_t*>(job.into.scales.data)[at / kBlock] = encode_block(
        static_cast<float*>(job.values.data) + at, static_cast<float*>(job.errors.data) + at,
        static_cast<std::int8_t*>(job.into.codes.data) + at, std::min(kBlock, end - at));
  }
}

HWY_FLATTEN void add_int8_kernel(const Int8Sum& job, Range range) {
  const Floats f;
  auto* total = static_cast<float*>(job.total.data);
  const std::int64_t end = range.begin + range.size;
  for (std::int64_t at = range.begin; at < end; at += kWidth) {
    const std::int64_t count = std::min(kWidth, end - at);
    FloatVector sum = job.restart ? hn::Zero(f) : load_first(f, total + at, count);
    for (const Int8Blocks& term : job.terms) sum = hn::Add(sum, load_decoded(term, at, count));
    store_first(sum, f, total + at, count);
  }
}

}  // namespace shardwise::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardwise::cpu {

HWY_EXPORT(encode_int8_kernel);
HWY_EXPORT(add_int8_kernel);

void encode_int8(const Int8Encode& job, Range range) {
  HWY_DYNAMIC_DISPATCH(encode_int8_kernel)(job, range);
}

void add_int8(const Int8Sum& job, Range range) {
  HWY_DYNAMIC_DISPATCH(add_int8_kernel)(job, range);
}

}  // namespace shardwise::cpu
#endif
