// All kernels are made of these loops. The file is included once per instruction set.
#if defined(SHARDWISE_LOOPS_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDWISE_LOOPS_INL_H
#undef SHARDWISE_LOOPS_INL_H
#else
#define SHARDWISE_LOOPS_INL_H
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <array>

#include "backend/cpu/lanes-inl.h"
#include "layout/layout.h"

HWY_BEFORE_NAMESPACE();
namespace shardwise::cpu::HWY_NAMESPACE {

using Block = std::array<float, kBlock>;

/// Calls `work(at, count)` for each vector of `range`. In all but the last, `count` is a constant.
template <class Work>
HWY_INLINE void for_each_vector(Range range, const Work& work) {
  const std::int64_t end = range.begin + range.size;
  std::int64_t at = range.begin;
  for (; at + kWidth <= end; at += kWidth) work(at, kWidth);
  if (at < end) work(at, end - at);
}

template <class Work>
HWY_INLINE void for_each_block(Range range, const Work& work) {
  const std::int64_t end = range.begin + range.size;
  for (std::int64_t at = range.begin; at < end; at += kBlock) {
    work(Range{at, std::min(kBlock, end - at)});
  }
}

/// Element i goes to partial sum i % 16, and the partial sums are added in halves.
HWY_INLINE float block_sum_of_squares(const float* values, std::int64_t count) {
  Block padded;
  if (HWY_UNLIKELY(count < kBlock)) {
    padded.fill(0);
    std::copy_n(values, count, padded.data());
    values = padded.data();
  }
  const Floats f;
  std::array<float, kSumLanes> partial;
  for (std::int64_t lane = 0; lane < kSumLanes; lane += kWidth) {
    FloatVector sum = hn::Zero(f);
    for (std::int64_t at = lane; at < kBlock; at += kSumLanes) {
      const FloatVector value = hn::LoadU(f, values + at);
      sum = hn::Add(sum, hn::Mul(value, value));
    }
    hn::StoreU(sum, f, partial.data() + lane);
  }
  std::array<float, 4> rest;
  for (std::size_t i = 0; i < rest.size(); ++i) {
    rest[i] = (partial[i] + partial[i + 8]) + (partial[i + 4] + partial[i + 12]);
  }
  return (rest[0] + rest[2]) + (rest[1] + rest[3]);
}

}  // namespace shardwise::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
