// The kernels that run a rule's maths. Each does one team's chunk of a job.
#pragma once

#include "backend/gpu/array_kernels.h"

namespace shardwise::gpu {

/// One thread's pack of a tensor, as rules/base/rule.h describes it. It loads everything first, so
/// that all loads are under way at once. The compiler drops those that a rule has no use for.
template <class Gpu, int kCount>
class Element {
 public:
  using Number = Pack<kCount>;

  SHARDWISE_MATH Element(const RuleJob& job, Place<Gpu, kCount> place) : job_(job), place_(place) {
    for (std::size_t i = 0; i < kMaxState; ++i) {
      if (job.state[i] != nullptr) state_[i] = place.load(job.state[i]);
    }
    const Number kept = job.master != nullptr ? place.load(job.master) : Number();
    if (job.gradient.data != nullptr) gradient_ = place.load(job.gradient);
    weight_ = place.load(job.weight);
    if (job.master != nullptr) weight_ = current_master<Gpu>(kept, weight_, job.weight.dtype);
  }

  /// Adding 0 makes a -0 positive, as on the CPU.
  SHARDWISE_MATH Number gradient() const { return (gradient_ + 0.0F) * job_.gradient_scale; }
  SHARDWISE_MATH Number weight() const { return weight_; }
  SHARDWISE_MATH Number state(std::size_t index) const { return state_[index]; }
  SHARDWISE_MATH float trust() const {
    return job_.norms == nullptr ? 1 : Gpu::template load<float>(&job_.norms->trust);
  }

  SHARDWISE_MATH void set_weight(const Number& value) { weight_ = value; }
  SHARDWISE_MATH void set_gradient(const Number& value) {
    gradient_ = value;
    place_.store(job_.gradient, value);
  }
  SHARDWISE_MATH void set_state(std::size_t index, const Number& value) {
    state_[index] = value;
    place_.store(job_.state[index], value);
  }
  SHARDWISE_MATH void measure(const Number& first, const Number& second) {
    first_ = first;
    second_ = second;
  }

  SHARDWISE_MATH void store_weight() const {
    if (job_.master != nullptr) place_.store(job_.master, weight_);
    place_.store(job_.weight, weight_);
  }
  template <class Put>
  SHARDWISE_MATH void put_measures(const Put& put) const {
    put(0, first_);
    put(1, second_);
  }

 private:
  const RuleJob& job_;
  Place<Gpu, kCount> place_;
  Number state_[kMaxState];  // NOLINT(modernize-avoid-c-arrays)
  Number gradient_;
  Number weight_;
  Number first_;
  Number second_;
};

template <class R>
SHARDWISE_MATH R rule_of(const RuleJob& job) {
  return *reinterpret_cast<const R*>(job.rule.data());
}

template <class R>
struct Apply {
  template <class Gpu>
  static SHARDWISE_MATH void run(const RuleJob& job, Range range) {
    const R rule = rule_of<R>(job);
    on_all_places<Gpu>(job.extent, range, [&](auto place) {
      Element element(job, place);
      rule.apply(element);
      element.store_weight();
    });
  }
};

template <class R>
struct Measure {
  template <class Gpu>
  static SHARDWISE_MATH void run(const RuleJob& job, Range range) {
    const R rule = rule_of<R>(job);
    Squares<2>::add_up<Gpu>(job.extent, range, job.norms, [&](auto place, const auto& put) {
      Element element(job, place);
      rule.measure(element);
      element.put_measures(put);
    });
  }
};

template <class R>
struct Trust {
  template <class Gpu>
  static SHARDWISE_MATH void run(const RuleJob& job, Range /*range*/) {
    Gpu::each([&](int thread) {
      if (thread != 0) return;
      const auto* stored = reinterpret_cast<const std::uint64_t*>(job.norms);
      std::array<std::uint64_t, 2 * ExactSum::kWords> words{};
      for (std::uint64_t& word : words) word = Gpu::template load<std::uint64_t>(stored++);
      Gpu::store(&job.norms->trust, trust_from(rule_of<R>(job), std::bit_cast<NormSums>(words)));
    });
  }
};

template <class R>
struct Maximum {
  template <class Gpu>
  static SHARDWISE_MATH void run(const RuleJob& job, Range range) {
    const R rule = rule_of<R>(job);
    auto& by_thread = Gpu::template shared<Items<float, kTeamSize>>();
    Gpu::each([&](int thread) {
      float most = 0;
      for_each_place<Gpu>(thread, job.extent, range, [&](auto place) {
        const auto candidates = rule.candidate(Element(job, place));
        for (const float value : candidates.lanes.at) most = value > most ? value : most;
      });
      by_thread.at[thread] = most;
    });
    Gpu::each([&](int thread) {
      if (thread != 0) return;
      float most = 0;
      for (const float value : by_thread.at) most = value > most ? value : most;
      // Floats that are not negative are in the order of their bits.
      Gpu::atomic_max(reinterpret_cast<std::uint32_t*>(job.largest),
                      std::bit_cast<std::uint32_t>(most));
    });
  }
};

}  // namespace shardwise::gpu
