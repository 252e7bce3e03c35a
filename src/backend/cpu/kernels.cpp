#include "backend/cpu/kernels.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <variant>

#include "backend/cpu/block_bits.h"
#include "backend/cpu/targets.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/kernels.cpp"
#include <hwy/foreach_target.h>  // Compiles this file again for each instruction set.
#include <hwy/highway.h>

#include "backend/cpu/element-inl.h"

// GCC leaves a lambda that several loops call out of line, even in a flattened function, and a
// step then takes five times as long.
#define SHARDWISE_LOOP_BODY HWY_ATTR __attribute__((always_inline))

HWY_BEFORE_NAMESPACE();
namespace shardwise::cpu::HWY_NAMESPACE {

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

/// If `arrays` has these dtypes, calls `work` for the whole vectors of `range`. Returns the rest.
template <DType kWeight, DType kGradient, class Work>
HWY_INLINE Range for_each_element_of(const Arrays& arrays, Range range, const Work& work) {
  if (arrays.weight.dtype != kWeight || arrays.gradient.dtype != kGradient) return range;
  if ((arrays.master == nullptr) != (kWeight == DType::kFloat32)) return range;
  const std::int64_t end = range.begin + range.size;
  std::int64_t at = range.begin;
  for (; at + kWidth <= end; at += kWidth) work(Element(arrays, at, kWidth), kWidth);
  return {at, end - at};
}

/// Calls `work(element, count)` for each vector of `range`. The usual dtypes get loops of their
/// own, since the branches on them cost a tenth of a step.
template <class Work>
HWY_INLINE void for_each_element(const Arrays& arrays, Range range, const Work& work) {
  if constexpr (kWidth >= 8) {  // More loops for narrower vectors are not worth the compile time.
    range = for_each_element_of<DType::kFloat32, DType::kFloat32>(arrays, range, work);
    range = for_each_element_of<DType::kBFloat16, DType::kBFloat16>(arrays, range, work);
    range = for_each_element_of<DType::kBFloat16, DType::kFloat32>(arrays, range, work);
    // A compact master is decoded into fp32 weights.
    range = for_each_element_of<DType::kFloat32, DType::kBFloat16>(arrays, range, work);
  }
  for_each_vector(range, [&](std::int64_t at, std::int64_t count)
                             SHARDWISE_LOOP_BODY { work(Element(arrays, at, count), count); });
}

/// This sums the squares of a block. Element i goes to partial sum i % 16, and the partial sums
/// are added in halves.
class BlockSquares {
 public:
  static constexpr std::int64_t kVectors = kSumLanes / kWidth;

  HWY_INLINE BlockSquares() {
    for (FloatVector& sum : partial_) sum = hn::Zero(Floats());
  }

  /// Takes the first `count` of the block's next `values`.
  HWY_INLINE void add(FloatVector values, std::int64_t count) {
    if (count < kWidth) values = hn::IfThenElseZero(hn::FirstN(Floats(), count), values);
    // Rotating keeps the sums in registers, and adding in halves gives the same from any start.
    const FloatVector sum = hn::Add(partial_[0], hn::Mul(values, values));
    for (std::int64_t i = 1; i < kVectors; ++i) partial_[i - 1] = partial_[i];
    partial_[kVectors - 1] = sum;
  }

  [[nodiscard]] HWY_INLINE float total() const {
    HWY_ALIGN std::array<float, kSumLanes> all;
    for (std::int64_t i = 0; i < kVectors; ++i) hn::Store(partial_[i], Floats(), &all[i * kWidth]);
    std::array<float, 4> rest;
    for (std::size_t i = 0; i < rest.size(); ++i) {
      rest[i] = (all[i] + all[i + 8]) + (all[i + 4] + all[i + 12]);
    }
    return (rest[0] + rest[2]) + (rest[1] + rest[3]);
  }

 private:
  // The constructor of a std::array is not compiled for NEON, and so could not call a vector's.
  FloatVector partial_[kVectors];
};

/// Adds the squares of `load(at, count)` over `range` to `sum`.
template <class Load>
HWY_INLINE void add_squares(Range range, ExactSum& sum, const Load& load) {
  for_each_block(range, [&](Range block) HWY_ATTR {
    BlockSquares squares;
    for_each_vector(block, [&](std::int64_t at, std::int64_t count)
                               HWY_ATTR { squares.add(load(at, count), count); });
    sum.add(squares.total());
  });
}

template <class R>
HWY_FLATTEN HWY_NOINLINE void measure_with(const R rule, const Arrays arrays, Range range,
                                           NormSums& sums) {
  if constexpr (requires(Element e) { rule.measure(e); }) {
    for_each_block(range, [&](Range block) HWY_ATTR {
      BlockSquares first;
      BlockSquares second;
      for_each_element(arrays, block, [&](Element element, std::int64_t count) SHARDWISE_LOOP_BODY {
        rule.measure(element);
        first.add(element.first_measure(), count);
        second.add(element.second_measure(), count);
      });
      sums[0].add(first.total());
      sums[1].add(second.total());
    });
  }
}

template <class R>
HWY_FLATTEN HWY_NOINLINE void apply_with(const R rule, const Arrays arrays, Range range) {
  if constexpr (requires(Element e) { rule.apply(e); }) {
    const auto apply = [&](Element element, std::int64_t /*count*/) SHARDWISE_LOOP_BODY {
      rule.apply(element);
      element.store_weight();
    };
    for_each_element(arrays, range, apply);
  }
}

template <class R>
HWY_FLATTEN HWY_NOINLINE void maximum_with(const R rule, const Arrays arrays, Range range,
                                           float& largest) {
  if constexpr (requires(Element e) { rule.candidate(e); }) {
    const Floats f;
    FloatVector most = hn::Set(f, largest);
    for_each_vector(range, [&](std::int64_t at, std::int64_t count) HWY_ATTR {
      const FloatVector value = rule.candidate(Element(arrays, at, count)).raw;
      most = hn::IfThenElse(hn::And(hn::FirstN(f, count), hn::Gt(value, most)), value, most);
    });
    largest = hn::GetLane(hn::MaxOfLanes(f, most));
  }
}

template <class Work>
HWY_INLINE void with_rule(const UpdateSpan& span, const Work& work) {
  std::visit([&](const auto* any) HWY_ATTR { std::visit(work, *any); }, span.rule);
}

void measure_kernel(const UpdateSpan& span, Range range, NormSums& sums) {
  with_rule(span,
            [&](const auto& rule) HWY_ATTR { measure_with(rule, Arrays(span), range, sums); });
}

void apply_kernel(const UpdateSpan& span, Range range) {
  with_rule(span, [&](const auto& rule) HWY_ATTR { apply_with(rule, Arrays(span), range); });
}

void maximum_kernel(const UpdateSpan& span, Range range, float& largest) {
  with_rule(span,
            [&](const auto& rule) HWY_ATTR { maximum_with(rule, Arrays(span), range, largest); });
}

HWY_FLATTEN void convert_kernel(const Copy& job, Range range) {
  const Array to = Array::of(job.to);
  const Array from = Array::of(job.from);
  for_each_vector(range, [&](std::int64_t at, std::int64_t count)
                             HWY_ATTR { to.store(from.load(at, count), at, count); });
}

void copy_kernel(const Copy& job, Range range) {
  const std::int64_t item = item_size(job.to.dtype);
  std::byte* to = static_cast<std::byte*>(job.to.data) + range.begin * item;
  if (job.from.data == nullptr) {
    std::memset(to, 0, range.size * item);
  } else if (job.from.dtype == job.to.dtype) {
    std::memcpy(to, static_cast<std::byte*>(job.from.data) + range.begin * item, range.size * item);
  } else {
    convert_kernel(job, range);
  }
}

HWY_FLATTEN void add_kernel(const Sum& job, Range range) {
  const Array total = Array::of(job.total);
  const std::span<const TensorView> terms = job.terms;
  const bool restart = job.restart;
  for_each_vector(range, [&](std::int64_t at, std::int64_t count) HWY_ATTR {
    FloatVector sum = restart ? hn::Zero(Floats()) : total.load(at, count);
    for (const TensorView& term : terms) sum = hn::Add(sum, Array::of(term).load(at, count));
    total.store(sum, at, count);
  });
}

HWY_FLATTEN void scale_kernel(const TensorView& view, float factor, Range range) {
  const Array values = Array::of(view);
  for_each_vector(range, [&](std::int64_t at, std::int64_t count) HWY_ATTR {
    values.store(hn::Mul(values.load(at, count), hn::Set(Floats(), factor)), at, count);
  });
}

HWY_FLATTEN void clamp_kernel(const Clamp& job, Range range) {
  const Array values = Array::of(job.values);
  const Bounds bounds = job.bounds;
  for_each_vector(range, [&](std::int64_t at, std::int64_t count) HWY_ATTR {
    values.store(clamp(Lanes(values.load(at, count)), bounds.low, bounds.high).raw, at, count);
  });
}

HWY_FLATTEN void sum_squares_kernel(const TensorView& view, Range range, ExactSum& sum) {
  // With so little arithmetic, a branch on the dtype for each vector would show.
  const auto add_as = [&](DType dtype) HWY_ATTR {
    const Array values{view.data, dtype};
    add_squares(range, sum, [&](std::int64_t at, std::int64_t count) HWY_ATTR {
      return values.load(at, count);
    });
  };
  if (view.dtype == DType::kFloat32) return add_as(DType::kFloat32);
  if (view.dtype == DType::kBFloat16) return add_as(DType::kBFloat16);
  add_as(DType::kFloat16);
}

HWY_FLATTEN void sum_terms_kernel(const NormPart& part, Range range, ExactSum& sum) {
  const Array values = Array::of(part.values);
  const NormTerm term = part.term;
  add_squares(range, sum, [&](std::int64_t at, std::int64_t count) HWY_ATTR {
    return term.root(Lanes(values.load(at, count))).raw;
  });
}

HWY_FLATTEN void largest_key_kernel(const NormPart& part, Range range, std::uint32_t& key) {
  const Array values = Array::of(part.values);
  const NormTerm term = part.term;
  for_each_vector(range, [&](std::int64_t at, std::int64_t count) HWY_ATTR {
    std::array<float, kWidth> magnitudes;
    hn::StoreU(term.magnitude(Lanes(values.load(at, count))).raw, Floats(), magnitudes.data());
    for (std::int64_t i = 0; i < count; ++i) key = std::max(key, term.key(magnitudes[i]));
  });
}

HWY_FLATTEN void refresh_kernel(const Copy& job, Range range) {
  auto* master = static_cast<float*>(job.to.data);
  const Array weight = Array::of(job.from);
  for_each_vector(range, [&](std::int64_t at, std::int64_t count) HWY_ATTR {
    store_first(current_master(master, weight, at, count), Floats(), master + at, count);
  });
}

HWY_INLINE FloatVector signed_scale(hn::Mask<Floats> positive, float scale) {
  return hn::IfThenElse(positive, hn::Set(Floats(), scale), hn::Set(Floats(), -scale));
}

HWY_FLATTEN void quantize_kernel(const Quantize& job, Range range) {
  const Floats f;
  auto* values = static_cast<float*>(job.values.data);
  const float scale = job.into.scale;
  for_each_block(range, [&](Range block) HWY_ATTR {
    BlockBits bits;
    for_each_vector(block, [&](std::int64_t at, std::int64_t count) HWY_ATTR {
      const FloatVector value = load_first(f, values + at, count);
      const auto positive = hn::Ge(value, hn::Zero(f));
      store_first(hn::Sub(value, signed_scale(positive, scale)), f, values + at, count);
      std::uint64_t lanes = 0;
      hn::StoreMaskBits(f, positive, reinterpret_cast<std::uint8_t*>(&lanes));
      bits.put(at - block.begin, lanes);
    });
    bits.store(job.into, block);
  });
}

HWY_FLATTEN void add_signs_kernel(const SignSum& job, Range range, ExactSum& squares) {
  const Floats f;
  auto* total = static_cast<float*>(job.total.data);
  for_each_block(range, [&](Range block) HWY_ATTR {
    bool restart = job.restart;
    for (const Signs& term : job.terms) {
      const BlockBits bits = BlockBits::load(term, block);
      for_each_vector(block, [&](std::int64_t at, std::int64_t count) HWY_ATTR {
        const std::uint64_t lanes = bits.from(at - block.begin) & ((1U << kWidth) - 1);
        const auto positive = hn::LoadMaskBits(f, reinterpret_cast<const std::uint8_t*>(&lanes));
        const FloatVector before = restart ? hn::Zero(f) : load_first(f, total + at, count);
        store_first(hn::Add(before, signed_scale(positive, term.scale)), f, total + at, count);
      });
      restart = false;
    }
    add_squares(block, squares, [&](std::int64_t at, std::int64_t count) HWY_ATTR {
      return load_first(f, total + at, count);
    });
  });
}

Kernels all_kernels() {
  return {
      // Highway's "AVX3" is better known by another name.
      .target = HWY_ARCH_X86 && HWY_TARGET <= HWY_AVX3 ? "AVX-512" : hwy::TargetName(HWY_TARGET),
      .copy = copy_kernel,
      .add = add_kernel,
      .scale = scale_kernel,
      .sum_squares = sum_squares_kernel,
      .clamp = clamp_kernel,
      .sum_terms = sum_terms_kernel,
      .largest_key = largest_key_kernel,
      .refresh_master = refresh_kernel,
      .measure = measure_kernel,
      .apply = apply_kernel,
      .maximum = maximum_kernel,
      .quantize = quantize_kernel,
      .add_signs = add_signs_kernel,
  };
}

}  // namespace shardwise::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardwise::cpu {

HWY_EXPORT(all_kernels);

Kernels kernels() { return HWY_DYNAMIC_DISPATCH(all_kernels)(); }

}  // namespace shardwise::cpu
#endif
