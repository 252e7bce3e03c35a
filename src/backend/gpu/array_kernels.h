// The kernels that know no rule. Each does one team's chunk of a job.
#pragma once

#include "backend/block_scale.h"
#include "backend/gpu/squares.h"

namespace shardwise::gpu {

template <class Gpu, class Work>
SHARDWISE_MATH void on_all_places(const Extent& extent, Range range, const Work& work) {
  Gpu::each([&](int thread) { for_each_place<Gpu>(thread, extent, range, work); });
}

template <class Gpu, class T>
SHARDWISE_MATH void move_one(const MoveJob& job, std::int64_t byte) {
  const auto* from = static_cast<const std::byte*>(job.from);
  Gpu::store(static_cast<std::byte*>(job.to) + byte,
             from == nullptr ? T{} : Gpu::template load<T>(from + byte));
}

template <class Gpu>
SHARDWISE_MATH void run(const MoveJob& job, Range range) {
  using Words = Items<std::uint32_t, kPackSize>;
  constexpr std::int64_t kWide = sizeof(Words);
  const std::int64_t begin = range.begin * 4;
  const std::int64_t end = smaller(begin + range.size * 4, job.bytes);
  const std::int64_t wide_end = job.extent.aligned ? end - end % kWide : begin;
  Gpu::each([&](int thread) {
    for (std::int64_t at = begin + thread * kWide; at < wide_end; at += kTeamSize * kWide) {
      move_one<Gpu, Words>(job, at);
    }
    for (std::int64_t at = wide_end + thread; at < end; at += kTeamSize) {
      move_one<Gpu, std::uint8_t>(job, at);
    }
  });
}

template <class Gpu>
SHARDWISE_MATH void run(const ConvertJob& job, Range range) {
  on_all_places<Gpu>(job.extent, range,
                     [&](auto place) { place.store(job.to, place.load(job.from)); });
}

template <class Gpu>
SHARDWISE_MATH void run(const ScaleJob& job, Range range) {
  on_all_places<Gpu>(job.extent, range, [&](auto place) {
    place.store(job.values, place.load(job.values) * job.factor);
  });
}

template <class Gpu>
SHARDWISE_MATH void run(const ClampJob& job, Range range) {
  on_all_places<Gpu>(job.extent, range, [&](auto place) {
    place.store(job.values, clamp(place.load(job.values), job.bounds.low, job.bounds.high));
  });
}

template <class Gpu>
SHARDWISE_MATH void run(const RefreshJob& job, Range range) {
  on_all_places<Gpu>(job.extent, range, [&](auto place) {
    const auto kept = place.load(job.master);
    place.store(job.master, current_master<Gpu>(kept, place.load(job.weight), job.weight.dtype));
  });
}

template <class Gpu>
SHARDWISE_MATH void run(const SumJob& job, Range range) {
  on_all_places<Gpu>(job.extent, range, [&](auto place) {
    auto sum = job.restart ? 0 : place.load(job.total);
    for (int term = 0; term < job.count; ++term) sum = sum + place.load(job.terms[term]);
    place.store(job.total, sum);
  });
}

template <class Gpu>
SHARDWISE_MATH void run(const SquaresJob& job, Range range) {
  Squares<1>::add_up<Gpu>(job.extent, range, job.squares,
                          [&](auto place, const auto& put) { put(0, place.load(job.values)); });
}

template <class Gpu>
SHARDWISE_MATH void run(const TermsJob& job, Range range) {
  Squares<1>::add_up<Gpu>(job.extent, range, job.squares, [&](auto place, const auto& put) {
    put(0, job.term.root(place.load(job.values)));
  });
}

template <class Gpu>
SHARDWISE_MATH void run(const KeyJob& job, Range range) {
  auto& by_thread = Gpu::template shared<Items<std::uint32_t, kTeamSize>>();
  const auto larger = [](std::uint32_t a, std::uint32_t b) { return a > b ? a : b; };
  Gpu::each([&](int thread) {
    std::uint32_t most = 0;
    for_each_place<Gpu>(thread, job.extent, range, [&](auto place) {
      const auto magnitudes = job.term.magnitude(place.load(job.values));
      for (const float value : magnitudes.lanes.at) most = larger(most, job.term.key(value));
    });
    by_thread.at[thread] = most;
  });
  Gpu::each([&](int thread) {
    if (thread != 0) return;
    std::uint32_t most = 0;
    for (const std::uint32_t key : by_thread.at) most = larger(most, key);
    Gpu::atomic_max(job.largest, most);
  });
}

/// A chunk's signs, on their way from the threads that have elements to those that have words.
struct ChunkSigns {
  bool positive[kChunkSize];  // NOLINT(modernize-avoid-c-arrays)

  template <int kCount>
  SHARDWISE_MATH Pack<kCount> take(std::int64_t at, const Pack<kCount>& values, float scale) {
    return Pack<kCount>::of([&](int i) {
      positive[at + i] = values[i] >= 0;
      return values[i] >= 0 ? scale : -scale;
    });
  }

  /// Writes those bits of a word that belong to the `count` signs from bit `first` on.
  template <class Gpu>
  SHARDWISE_MATH void store(std::uint32_t* words, std::int64_t word, std::int64_t first,
                            std::int64_t count) const {
    std::uint32_t ours = 0;
    std::uint32_t bits = 0;
    for (int bit = 0; bit < 32; ++bit) {
      const std::int64_t at = word * 32 + bit - first;
      if (at < 0 || at >= count) continue;
      ours |= 1U << bit;
      bits |= static_cast<std::uint32_t>(positive[at]) << bit;
    }
    if (ours == ~0U) return Gpu::store(words + word, bits);
    // The word's other bits may be another team's.
    Gpu::atomic_and(words + word, ~ours);
    Gpu::atomic_or(words + word, bits);
  }
};

template <class Gpu>
SHARDWISE_MATH void run(const QuantizeJob& job, Range range) {
  ChunkSigns& signs = Gpu::template shared<ChunkSigns>();
  on_all_places<Gpu>(job.extent, range, [&](auto place) {
    const auto values = place.load(job.values);
    place.store(job.values, values - signs.take(place.at - range.begin, values, job.into.scale));
  });
  const std::int64_t first = job.into.first + range.begin;
  Gpu::each([&](int thread) {
    for (std::int64_t word = first / 32 + thread; word * 32 < first + range.size;
         word += kTeamSize) {
      signs.template store<Gpu>(job.into.words, word, first, range.size);
    }
  });
}

template <class Gpu, int kCount>
SHARDWISE_MATH Pack<kCount> load_signs(Place<Gpu, kCount> place, const SignWords& signs) {
  return Pack<kCount>::of([&](int i) {
    const std::int64_t bit = signs.first + place.at + i;
    const auto word = Gpu::template load<std::uint32_t>(signs.words + bit / 32);
    return (word >> bit % 32 & 1) != 0 ? signs.scale : -signs.scale;
  });
}

template <class Gpu>
SHARDWISE_MATH void run(const SignSumJob& job, Range range) {
  const auto add = [&](auto place) {
    auto sum = job.restart ? 0 : place.load(job.total);
    for (int term = 0; term < job.count; ++term) sum = sum + load_signs(place, job.terms[term]);
    place.store(job.total, sum);
    return sum;
  };
  if (job.squares == nullptr) return on_all_places<Gpu>(job.extent, range, add);
  Squares<1>::add_up<Gpu>(job.extent, range, job.squares,
                          [&](auto place, const auto& put) { put(0, add(place)); });
}

/// A chunk's scales, on their way from the threads that have elements to those that have blocks.
struct ChunkScales {
  static constexpr int kBlocks = kChunkSize / kBlock;
  /// No scale has this bit, so it can say that a value was not zero before its error was added.
  static constexpr std::uint16_t kUsed = 0x8000;

  // Rows are padded so that the threads of a warp meet in no bank of shared memory.
  // NOLINTBEGIN(modernize-avoid-c-arrays)
  std::uint16_t of_element[kBlocks][kBlock + 2];
  std::uint16_t of_block[kBlocks];
  bool keeps_errors[kBlocks];
  // NOLINTEND(modernize-avoid-c-arrays)

  template <int kCount>
  SHARDWISE_MATH void put(std::int64_t at, const Pack<kCount>& given, const Pack<kCount>& due) {
    for (int i = 0; i < kCount; ++i) {
      of_element[at / kBlock][at % kBlock + i] =
          block_scale::needed_for(due[i]) | (given[i] != 0 ? kUsed : 0);
    }
  }

  SHARDWISE_MATH std::uint16_t choose(int block, std::int64_t size) {
    std::uint16_t most = 0;
    bool is_used = false;
    for (int i = 0; i < size; ++i) {
      const std::uint16_t needed = of_element[block][i] & (kUsed - 1);
      most = needed > most ? needed : most;
      is_used = is_used || of_element[block][i] >= kUsed;
    }
    keeps_errors[block] = !is_used || most == block_scale::kNotFinite;
    return of_block[block] = is_used ? most : 0;
  }
};

template <class Gpu, int kCount>
SHARDWISE_MATH void encode(Place<Gpu, kCount> place, const Int8EncodeJob& job, float scale,
                           bool keeps_errors) {
  Items<std::int8_t, kCount> codes = {};
  if (!keeps_errors) {
    const Pack<kCount> due = place.load(job.values) + place.load(job.errors);
    const auto rounded = Pack<kCount>::of([&](int i) {
      const float code = scale == 0 ? 0 : ::rintf(block_scale::kLevels * (due[i] / scale));
      codes.at[i] = static_cast<std::int8_t>(code);
      return static_cast<float>(codes.at[i]);
    });
    place.store(job.errors, scale == 0 ? 0 : due - block_scale::decode(rounded, scale));
  }
  Gpu::store(job.into.codes + place.at, codes);
}

template <class Gpu>
SHARDWISE_MATH void run(const Int8EncodeJob& job, Range range) {
  ChunkScales& scales = Gpu::template shared<ChunkScales>();
  on_all_places<Gpu>(job.extent, range, [&](auto place) {
    const auto given = place.load(job.values);
    scales.put(place.at - range.begin, given, given + place.load(job.errors));
  });
  Gpu::each([&](int block) {
    const std::int64_t size = smaller(kBlock, range.size - block * kBlock);
    if (size <= 0) return;
    Gpu::store(job.into.scales + range.begin / kBlock + block, scales.choose(block, size));
  });
  on_all_places<Gpu>(job.extent, range, [&](auto place) {
    const std::int64_t block = (place.at - range.begin) / kBlock;
    encode(place, job, block_scale::value_of(scales.of_block[block]), scales.keeps_errors[block]);
  });
}

template <class Gpu, int kCount>
SHARDWISE_MATH Pack<kCount> load_decoded(Place<Gpu, kCount> place, const Int8Arrays& blocks) {
  const auto codes = Gpu::template load<Items<std::int8_t, kCount>>(blocks.codes + place.at);
  const auto scale = Gpu::template load<std::uint16_t>(blocks.scales + place.at / kBlock);
  const auto wide = Pack<kCount>::of([&](int i) { return static_cast<float>(codes.at[i]); });
  return block_scale::decode(wide, block_scale::value_of(scale));
}

template <class Gpu>
SHARDWISE_MATH void run(const Int8SumJob& job, Range range) {
  on_all_places<Gpu>(job.extent, range, [&](auto place) {
    auto sum = job.restart ? 0 : place.load(job.total);
    for (int term = 0; term < job.count; ++term) sum = sum + load_decoded(place, job.terms[term]);
    place.store(job.total, sum);
  });
}

}  // namespace shardwise::gpu
