// The kernels that run a rule on compact arrays. A thread decodes its pack into registers. The new
// moments then wait in shared memory, a tile at a time, until their groups' scales are known.
#pragma once

#include <utility>

#include "backend/compact/codec.h"
#include "backend/gpu/rule_kernels.h"

namespace shardwise::gpu {

template <class... Rules>
constexpr std::size_t most_arrays(std::type_identity<std::variant<Rules...>> /*registry*/) {
  return std::max({Rules::kState.size()...});
}

/// Calls `work` with the job's rule as its own type.
template <class Work, std::size_t... kIndex>
SHARDWISE_MATH void with_rule(const CompactJob& job, const Work& work,
                              std::index_sequence<kIndex...> /*all*/) {
  ((job.rule_index == kIndex ? work(rule_of<std::variant_alternative_t<kIndex, AnyRule>>(job))
                             : void()),
   ...);
}

/// Returns the noise of the element that comes `lane` after the one `at`, in the same group.
SHARDWISE_MATH codec::Word noise_of(const CompactJob& job, std::int64_t at, std::size_t array,
                                    int lane) {
  const auto group = job.first_group + static_cast<codec::Word>(at / kScaleGroup);
  return codec::noise_at(codec::noise_of_group(job.compact.key, group, array),
                         static_cast<codec::Word>(at % kScaleGroup + lane));
}

/// This is Element for a CompactJob. Nothing is stored until the rule is done.
template <class Gpu, int kCount>
class CompactElement {
 public:
  using Number = Pack<kCount>;

  SHARDWISE_MATH CompactElement(const CompactJob& job, Place<Gpu, kCount> place)
      : job_(job), place_(place) {
    for (std::size_t i = 0; i < kArrays; ++i) {
      if (job.state[i] != nullptr) state_[i] = place.load(job.state[i]);
    }
    for (std::size_t i = 0; i < kMaxCompact; ++i) {
      if (job.compact.state[i]) state_[i] = decode(job.compact.state[i]);
    }
    gradient_ = place.load(job.gradient);
    weight_ = place.load(job.weight);
    if (job.master != nullptr) {
      weight_ = current_master<Gpu>(place.load(job.master), weight_, job.weight.dtype);
    } else if (job.compact.master.encoding == Encoding::kMaster24) {
      const auto rests = load<std::int8_t>(job.compact.master.codes);
      weight_ = Number::of([&](int i) {
        return codec::Master24::decode(codec::bits_of(weight_[i]) >> 16, rests.at[i]);
      });
    }
  }

  SHARDWISE_MATH Number gradient() const { return (gradient_ + 0.0F) * job_.gradient_scale; }
  SHARDWISE_MATH Number weight() const { return weight_; }
  SHARDWISE_MATH Number state(std::size_t index) const { return state_[index]; }
  SHARDWISE_MATH float trust() const {
    return job_.norms == nullptr ? 1 : Gpu::template load<float>(&job_.norms->trust);
  }

  SHARDWISE_MATH void set_weight(const Number& value) { weight_ = value; }
  SHARDWISE_MATH void set_state(std::size_t index, const Number& value) { state_[index] = value; }
  SHARDWISE_MATH void measure(const Number& first, const Number& second) {
    first_ = first;
    second_ = second;
  }

  SHARDWISE_MATH void run_rule(bool measures, bool applies) {
    const auto run = [&]<class R>(const R& rule) {
      if constexpr (LayerwiseRule<R>) {
        if (measures) rule.measure(*this);
      }
      if (applies) rule.apply(*this);
    };
    with_rule(job_, run, std::make_index_sequence<std::variant_size_v<AnyRule>>());
    for (std::size_t i = 0; i < kArrays; ++i) {
      const bool is_written = (job_.written >> i & 1) != 0;
      if (is_written && job_.state[i] != nullptr) place_.store(job_.state[i], state_[i]);
    }
  }

  template <class Put>
  SHARDWISE_MATH void put_measures(const Put& put) const {
    put(0, first_);
    put(1, second_);
  }

  SHARDWISE_MATH void store_weight() const {
    const Codes& master = job_.compact.master;
    if (!master) {
      if (job_.master != nullptr) place_.store(job_.master, weight_);
      return place_.store(job_.weight, weight_);
    }
    const bool has_rest = master.encoding == Encoding::kMaster24;
    Items<std::uint16_t, kCount> weights;
    Items<std::uint8_t, kCount> rests;
    for (int i = 0; i < kCount; ++i) {
      const codec::Word noise = noise_of(job_, place_.at, codec::kMaster, i);
      const codec::Word rounded = has_rest ? codec::Master24::round(weight_[i], noise)
                                           : codec::to_bf16(weight_[i], noise) << 16;
      weights.at[i] = codec::Master24::weight_of(rounded);
      rests.at[i] = codec::Master24::rest_of(rounded);
    }
    Gpu::store(static_cast<std::uint16_t*>(job_.weight.data) + place_.at, weights);
    if (has_rest) Gpu::store(static_cast<std::uint8_t*>(master.codes) + place_.at, rests);
  }

 private:
  static constexpr std::size_t kArrays = most_arrays(std::type_identity<AnyRule>());

  template <class T>
  SHARDWISE_MATH Items<T, kCount> load(const void* array) const {
    return Gpu::template load<Items<T, kCount>>(static_cast<const T*>(array) + place_.at);
  }

  template <class Format>
  SHARDWISE_MATH Number decode_as(const Codes& from) const {
    const auto codes = load<std::uint8_t>(from.codes);
    const auto scale = Gpu::template load<std::uint8_t>(from.scales + place_.at / kScaleGroup);
    return Number::of([&](int i) { return Format::decode(codes.at[i], scale); });
  }

  SHARDWISE_MATH Number decode(const Codes& from) const {
    if (from.encoding == Encoding::kSigned8) return decode_as<codec::Signed8>(from);
    if (from.encoding == Encoding::kSquare8) return decode_as<codec::Square8>(from);
    return place_.load(Array{from.codes, DType::kBFloat16});
  }

  const CompactJob& job_;
  Place<Gpu, kCount> place_;
  Number state_[kArrays];  // NOLINT(modernize-avoid-c-arrays)
  Number gradient_;
  Number weight_;
  Number first_;
  Number second_;
};

/// A team's new moments, on their way to being encoded. Positions count from the tile's start.
class MomentTile {
 public:
  static constexpr int kSize = kTeamSize * kPackSize;

  template <int kCount>
  SHARDWISE_MATH void put(std::size_t array, int at, const Pack<kCount>& values) {
    for (int i = 0; i < kCount; ++i)
      values_[array][at / kScaleGroup][at % kScaleGroup + i] = values[i];
  }

  /// A thread does one group of one array.
  template <class Gpu>
  SHARDWISE_MATH void find_scale(int thread, const CompactJob& job, Range tile) {
    const int array = thread / kGroups;
    const int group = thread % kGroups;
    if (array >= static_cast<int>(kMaxCompact) || group * kScaleGroup >= tile.size) return;
    const Codes& to = job.compact.state[array];
    if (!has_scales(to.encoding)) return;
    codec::Word largest = 0;
    for (int i = 0; i < smaller(kScaleGroup, tile.size - group * kScaleGroup); ++i) {
      const codec::Word size = codec::bits_of(values_[array][group][i]) & codec::kMagnitude;
      largest = size > largest ? size : largest;
    }
    const auto scale = static_cast<std::uint8_t>(to.encoding == Encoding::kSigned8
                                                     ? codec::Signed8::scale(largest)
                                                     : codec::Square8::scale(largest));
    scales_[array][group] = scale;
    Gpu::store(to.scales + tile.begin / kScaleGroup + group, scale);
  }

  template <class Gpu, int kCount>
  SHARDWISE_MATH void encode(std::size_t array, const CompactJob& job, Place<Gpu, kCount> place,
                             int at) const {
    const Codes& to = job.compact.state[array];
    const auto store = [&]<class Code>(Code /*kind*/, const auto& encode_one) {
      Items<Code, kCount> codes;
      for (int i = 0; i < kCount; ++i) {
        codes.at[i] = encode_one(values_[array][at / kScaleGroup][at % kScaleGroup + i],
                                 noise_of(job, place.at, array, i));
      }
      Gpu::store(static_cast<Code*>(to.codes) + place.at, codes);
    };
    if (to.encoding == Encoding::kBFloat16) {
      return store(std::uint16_t{}, [](float x, codec::Word r) { return codec::to_bf16(x, r); });
    }
    const codec::Word scale = scales_[array][at / kScaleGroup];
    store(std::uint8_t{}, [&](float value, codec::Word noise) {
      return to.encoding == Encoding::kSigned8 ? codec::Signed8::encode(value, scale, noise)
                                               : codec::Square8::encode(value, scale, noise);
    });
  }

 private:
  static constexpr int kGroups = kSize / kScaleGroup;

  // Rows are padded so that the threads of a warp meet in no bank of shared memory.
  // NOLINTBEGIN(modernize-avoid-c-arrays)
  float values_[kMaxCompact][kGroups][kScaleGroup + 1];
  codec::Word scales_[kMaxCompact][kGroups];
  // NOLINTEND(modernize-avoid-c-arrays)
};

template <class Gpu>
SHARDWISE_MATH void run(const CompactMeasureJob& job, Range range) {
  Squares<2>::add_up<Gpu>(job.extent, range, job.norms, [&](auto place, const auto& put) {
    CompactElement element(job, place);
    element.run_rule(/*measures=*/true, /*applies=*/false);
    element.put_measures(put);
  });
}

template <class Gpu>
SHARDWISE_MATH void run(const CompactApplyJob& job, Range range) {
  MomentTile& moments = Gpu::template shared<MomentTile>();
  for (std::int64_t done = 0; done < range.size; done += MomentTile::kSize) {
    const Range tile{range.begin + done, smaller(MomentTile::kSize, range.size - done)};
    const auto for_each_moment = [&](auto place, const auto& work) {
      // Constant indices let the moments stay in registers.
      const auto at = static_cast<int>(place.at - tile.begin);
      if (job.compact.state[0]) work(0, at);
      if (job.compact.state[1]) work(1, at);
      if (job.compact.state[2]) work(2, at);
    };
    on_all_places<Gpu>(job.extent, tile, [&](auto place) {
      CompactElement element(job, place);
      element.run_rule(job.compact.repeats_measure, /*applies=*/true);
      element.store_weight();
      for_each_moment(
          place, [&](std::size_t array, int at) { moments.put(array, at, element.state(array)); });
    });
    Gpu::each([&](int thread) { moments.find_scale<Gpu>(thread, job, tile); });
    on_all_places<Gpu>(job.extent, tile, [&](auto place) {
      for_each_moment(place,
                      [&](std::size_t array, int at) { moments.encode(array, job, place, at); });
    });
  }
}

}  // namespace shardwise::gpu
