// A rule sees CPU memory through this. The file is included once per instruction set.
#if defined(SHARDWISE_ELEMENT_INL_H) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDWISE_ELEMENT_INL_H
#undef SHARDWISE_ELEMENT_INL_H
#else
#define SHARDWISE_ELEMENT_INL_H
#endif

#include <hwy/highway.h>

#include <array>

#include "backend/backend.h"
#include "backend/cpu/lanes-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardwise::cpu::HWY_NAMESPACE {

HWY_INLINE FloatVector current_master(const float* master, const Array& weight, std::int64_t at,
                                      std::int64_t count) {
  const FloatVector kept = load_first(Floats(), master + at, count);
  const FloatVector live = weight.load(at, count);
  const FloatVector rounded = round_to(kept, weight.dtype);
  const auto same = hn::Eq(hn::BitCast(Words(), rounded), hn::BitCast(Words(), live));
  return hn::IfThenElse(hn::RebindMask(Floats(), same), kept, live);
}

/// This copies a span's pointers, so that the compiler need not reload them after every store.
struct Arrays {
  Array weight;
  Array gradient;
  float* master;
  std::array<float*, kMaxState> state;
  float gradient_scale;
  float trust;

  explicit Arrays(const UpdateSpan& span)
      : weight(Array::of(span.weight)),
        gradient(Array::of(span.gradient)),
        master(span.master),
        state(span.state),
        gradient_scale(span.gradient_scale),
        trust(span.norms == nullptr ? 1 : span.norms->trust) {}
};

/// One vector's worth of a tensor, as rules/base/rule.h describes it.
class Element {
 public:
  HWY_INLINE Element(const Arrays& arrays, std::int64_t at, std::int64_t count)
      : arrays_(arrays),
        at_(at),
        count_(count),
        weight_(arrays.master != nullptr ? current_master(arrays.master, arrays.weight, at, count)
                                         : arrays.weight.load(at, count)) {
    arrays.weight.prefetch(at);
    if (arrays.master != nullptr) prefetch_after(arrays.master, at, sizeof(float));
  }

  [[nodiscard]] Lanes gradient() const {
    arrays_.gradient.prefetch(at_);
    // Adding 0 makes a -0 positive, as it would be had the gradient gone through a sum.
    return (Lanes(arrays_.gradient.load(at_, count_)) + 0) * arrays_.gradient_scale;
  }
  [[nodiscard]] Lanes weight() const { return weight_; }
  [[nodiscard]] Lanes state(std::size_t index) const {
    return Lanes(load_first(Floats(), arrays_.state[index] + at_, count_));
  }
  [[nodiscard]] float trust() const { return arrays_.trust; }

  void set_weight(const Lanes& value) { weight_ = value; }
  void set_gradient(const Lanes& value) { arrays_.gradient.store(value.raw, at_, count_); }
  void set_state(std::size_t index, const Lanes& value) {
    prefetch_after(arrays_.state[index], at_, sizeof(float));
    store_first(value.raw, Floats(), arrays_.state[index] + at_, count_);
  }
  void measure(const Lanes& first, const Lanes& second) {
    first_ = first;
    second_ = second;
  }

  void store_weight() const {
    if (arrays_.master != nullptr) store_first(weight_.raw, Floats(), arrays_.master + at_, count_);
    arrays_.weight.store(weight_.raw, at_, count_);
  }
  [[nodiscard]] FloatVector first_measure() const { return first_.raw; }
  [[nodiscard]] FloatVector second_measure() const { return second_.raw; }

 private:
  const Arrays& arrays_;
  std::int64_t at_;
  std::int64_t count_;
  Lanes weight_;
  Lanes first_ = 0;
  Lanes second_ = 0;
};

}  // namespace shardwise::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
