#include "backend/cpu/kernels.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <variant>

#include "backend/cpu/block_bits.h"

// Lanes cannot hold sizeless vectors. These kernels wait for memory, so NEON is enough.
#define HWY_DISABLED_TARGETS (HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "backend/cpu/kernels.cpp"
#include <hwy/foreach_target.h>  // Compiles this file again for each instruction set.
#include <hwy/highway.h>

#include "backend/cpu/element-inl.h"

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

template <class R>
HWY_FLATTEN HWY_NOINLINE void measure_with(const R rule, const Arrays arrays, Range range,
                                           NormSums& sums) {
  if constexpr (requires(Element e) { rule.measure(e); }) {
    HWY_ALIGN Block first;
    HWY_ALIGN Block second;
    for_each_block(range, [&](Range block) HWY_ATTR {
      for_each_vector(block, [&](std::int64_t at, std::int64_t count) HWY_ATTR {
        Element element(arrays, at, count);
        rule.measure(element);
        element.store_measures(&first[at - block.begin], &second[at - block.begin]);
      });
      sums[0].add(block_sum_of_squares(first.data(), block.size));
      sums[1].add(block_sum_of_squares(second.data(), block.size));
    });
  }
}

template <class R>
HWY_FLATTEN HWY_NOINLINE void apply_with(const R rule, const Arrays arrays, Range range) {
  if constexpr (requires(Element e) { rule.apply(e); }) {
    for_each_vector(range, [&](std::int64_t at, std::int64_t count) HWY_ATTR {
      Element element(arrays, at, count);
      rule.apply(element);
      element.store_weight();
    });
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

/// Calls `use(results, count)` for each block, with what `map` makes of its elements.
template <class Map, class Use>
HWY_INLINE void map_blocks(const TensorView& view, Range range, const Map& map, const Use& use) {
  const Array values = Array::of(view);
  HWY_ALIGN Block results;
  for_each_block(range, [&](Range block) HWY_ATTR {
    for_each_vector(block, [&](std::int64_t at, std::int64_t count) HWY_ATTR {
      hn::Store(map(Lanes(values.load(at, count))).raw, Floats(), &results[at - block.begin]);
    });
    use(results.data(), block.size);
  });
}

HWY_FLATTEN void sum_squares_kernel(const TensorView& view, Range range, ExactSum& sum) {
  map_blocks(
      view, range, [](const Lanes& x) HWY_ATTR { return x; },
      [&](const float* x, std::int64_t count)
          HWY_ATTR { sum.add(block_sum_of_squares(x, count)); });
}

HWY_FLATTEN void sum_terms_kernel(const NormPart& part, Range range, ExactSum& sum) {
  const NormTerm term = part.term;
  map_blocks(
      part.values, range, [&](const Lanes& x) HWY_ATTR { return term.root(x); },
      [&](const float* roots, std::int64_t count)
          HWY_ATTR { sum.add(block_sum_of_squares(roots, count)); });
}

HWY_FLATTEN void largest_key_kernel(const NormPart& part, Range range, std::uint32_t& key) {
  const NormTerm term = part.term;
  map_blocks(
      part.values, range, [&](const Lanes& x) HWY_ATTR { return term.magnitude(x); },
      [&](const float* magnitudes, std::int64_t count) HWY_ATTR {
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
    squares.add(block_sum_of_squares(total + block.begin, block.size));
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
