// The number type that rules compute with on a GPU, and its loads and stores in every dtype.
//
// Kernels are generic over `Gpu`, which supplies all that differs between CUDA and the simulation:
//
//   Gpu::each(work)                  calls work(thread) on all of the team, and then waits for all
//   Gpu::shared<T>()                 the team's one T, with arbitrary contents
//   Gpu::load<T>(p), store(p, t)     device memory
//   Gpu::atomic_add, _and, _or, _max device memory too
//   Gpu::from_half, to_half          fp16's bits, rounding to nearest even
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#include "backend/gpu/jobs.h"
#include "layout/layout.h"

namespace shardwise::gpu {

/// Aligned as a whole, so that it moves in one instruction.
template <class T, int kCount>
struct alignas(sizeof(T) * kCount) Items {
  T at[kCount];  // NOLINT(modernize-avoid-c-arrays)
};

/// Comparisons go as the CPU's do, so that NaN and -0 give the same results.
template <int kCount>
struct Pack {
  Items<float, kCount> lanes;

  SHARDWISE_MATH Pack(float value = 0) {  // NOLINT(google-explicit-constructor)
    for (int i = 0; i < kCount; ++i) lanes.at[i] = value;
  }

  SHARDWISE_MATH float operator[](int lane) const { return lanes.at[lane]; }

  template <class ValueOf>
  static SHARDWISE_MATH Pack of(const ValueOf& value_of) {
    Pack pack;
    for (int i = 0; i < kCount; ++i) pack.lanes.at[i] = value_of(i);
    return pack;
  }

  friend SHARDWISE_MATH Pack operator+(const Pack& a, const Pack& b) {
    return of([&](int i) { return a[i] + b[i]; });
  }
  friend SHARDWISE_MATH Pack operator-(const Pack& a, const Pack& b) {
    return of([&](int i) { return a[i] - b[i]; });
  }
  friend SHARDWISE_MATH Pack operator*(const Pack& a, const Pack& b) {
    return of([&](int i) { return a[i] * b[i]; });
  }
  friend SHARDWISE_MATH Pack operator/(const Pack& a, const Pack& b) {
    return of([&](int i) { return a[i] / b[i]; });
  }
  friend SHARDWISE_MATH Pack min(const Pack& a, const Pack& b) {
    return of([&](int i) { return a[i] < b[i] ? a[i] : b[i]; });
  }
  friend SHARDWISE_MATH Pack max(const Pack& a, const Pack& b) {
    return of([&](int i) { return a[i] > b[i] ? a[i] : b[i]; });
  }
  friend SHARDWISE_MATH Pack clamp(const Pack& a, const Pack& low, const Pack& high) {
    return min(high, max(low, a));
  }
  friend SHARDWISE_MATH Pack sqrt(const Pack& a) {
    return of([&](int i) { return ::sqrtf(a[i]); });
  }
  friend SHARDWISE_MATH Pack sign(const Pack& a) {
    return of([&](int i) { return a[i] < 0 ? -1.0F : (a[i] > 0 ? 1.0F : 0.0F); });
  }
};

template <class Gpu, int kCount>
SHARDWISE_MATH Pack<kCount> widen(const Items<std::uint16_t, kCount>& halves, DType dtype) {
  if (dtype == DType::kFloat16) {
    return Pack<kCount>::of([&](int i) { return Gpu::from_half(halves.at[i]); });
  }
  return Pack<kCount>::of(
      [&](int i) { return std::bit_cast<float>(static_cast<std::uint32_t>(halves.at[i]) << 16); });
}

template <class Gpu, int kCount>
SHARDWISE_MATH Items<std::uint16_t, kCount> narrow(const Pack<kCount>& pack, DType dtype) {
  Items<std::uint16_t, kCount> halves;
  if (dtype == DType::kFloat16) {
    for (int i = 0; i < kCount; ++i) halves.at[i] = Gpu::to_half(pack[i]);
    return halves;
  }
  for (int i = 0; i < kCount; ++i) {
    const auto bits = std::bit_cast<std::uint32_t>(pack[i]);
    const bool is_nan = (bits & 0x7FFFFFFF) > 0x7F800000;
    halves.at[i] = is_nan ? 0x7FC0 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  }
  return halves;
}

/// `kCount` elements from `at` on, in whichever arrays.
template <class Gpu, int kCount>
struct Place {
  using Number = Pack<kCount>;
  using Halves = Items<std::uint16_t, kCount>;

  std::int64_t at;

  SHARDWISE_MATH Number load(const float* values) const {
    Number pack;
    pack.lanes = Gpu::template load<Items<float, kCount>>(values + at);
    return pack;
  }

  SHARDWISE_MATH Number load(const Array& array) const {
    if (array.dtype == DType::kFloat32) return load(static_cast<const float*>(array.data));
    const auto halves = Gpu::template load<Halves>(static_cast<std::uint16_t*>(array.data) + at);
    return widen<Gpu>(halves, array.dtype);
  }

  SHARDWISE_MATH void store(float* values, const Number& pack) const {
    Gpu::store(values + at, pack.lanes);
  }

  SHARDWISE_MATH void store(const Array& array, const Number& pack) const {
    if (array.dtype == DType::kFloat32) return store(static_cast<float*>(array.data), pack);
    Gpu::store(static_cast<std::uint16_t*>(array.data) + at, narrow<Gpu>(pack, array.dtype));
  }
};

/// Returns the master where it rounds to the weight, and elsewhere the weight.
template <class Gpu, int kCount>
SHARDWISE_MATH Pack<kCount> current_master(const Pack<kCount>& kept, const Pack<kCount>& live,
                                           DType dtype) {
  const Pack<kCount> rounded = widen<Gpu>(narrow<Gpu>(kept, dtype), dtype);
  return Pack<kCount>::of([&](int i) {
    const bool same =
        std::bit_cast<std::uint32_t>(rounded[i]) == std::bit_cast<std::uint32_t>(live[i]);
    return same ? kept[i] : live[i];
  });
}

SHARDWISE_MATH std::int64_t smaller(std::int64_t a, std::int64_t b) { return a < b ? a : b; }

/// Calls `work(place)` for this thread's share of `range`. Neighbouring threads get neighbouring
/// packs. What is not a whole, aligned pack goes element by element.
template <class Gpu, class Work>
SHARDWISE_MATH void for_each_place(int thread, const Extent& extent, Range range,
                                   const Work& work) {
  const std::int64_t end = range.begin + range.size;
  const std::int64_t packs_end = extent.aligned ? end - range.size % kPackSize : range.begin;
  for (std::int64_t at = range.begin + thread * kPackSize; at < packs_end;
       at += kTeamSize * kPackSize) {
    work(Place<Gpu, kPackSize>{at});
  }
  for (std::int64_t at = packs_end + thread; at < end; at += kTeamSize) work(Place<Gpu, 1>{at});
}

}  // namespace shardwise::gpu
