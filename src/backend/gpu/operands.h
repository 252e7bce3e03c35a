// The memory of any job, so that one piece of code can cut jobs up and take them to the host.
#pragma once

#include <cstdint>

#include "backend/backend.h"

namespace shardwise::gpu {

inline bool is_on_device(const TensorView& view) { return view.device != Device::kCpu; }

/// For each kind of job:
///
///   skip(job, elements)  moves on what it points to other than through views
///   views(job, visit)    calls visit(view, access) for each view, with what the CPU would do to it
///
/// Views without data do not count.
template <class Job>
struct Operands;

template <>
struct Operands<Copy> {
  Access to = Access::kOverwrite;

  static void skip(Copy& /*copy*/, std::int64_t /*elements*/) {}
  template <class Visit>
  void views(Copy& copy, const Visit& visit) const {
    visit(copy.to, to);
    visit(copy.from, Access::kRead);
  }
};

template <>
struct Operands<Sum> {
  static void skip(Sum& /*sum*/, std::int64_t /*elements*/) {}
  template <class Visit>
  void views(Sum& sum, const Visit& visit) const {
    visit(sum.total, sum.restart ? Access::kOverwrite : Access::kUpdate);
    for (TensorView& term : sum.terms) visit(term, Access::kRead);
  }
};

template <>
struct Operands<UpdateSpan> {
  Phase phase;

  static void skip(UpdateSpan& span, std::int64_t elements) {
    span.begin += elements;
    span.compact = span.compact.after(elements);
    if (span.master != nullptr) span.master += elements;
    for (float*& state : span.state) state = state == nullptr ? nullptr : state + elements;
  }
  // The weight comes down even where there is a master, since the user may have changed it.
  template <class Visit>
  void views(UpdateSpan& span, const Visit& visit) const {
    visit(span.weight, phase == Phase::kApply ? Access::kUpdate : Access::kRead);
    visit(span.gradient, Access::kUpdate);
  }
};

/// Returns the bytes that one element of the job takes in the memory of `device`.
template <class Job>
std::int64_t bytes_on(Device device, Job job, const Operands<Job>& operands) {
  std::int64_t bytes = 0;
  operands.views(job, [&](const TensorView& view, Access /*access*/) {
    if (view.data != nullptr && view.device == device) bytes += item_size(view.dtype);
  });
  return bytes;
}

}  // namespace shardwise::gpu
