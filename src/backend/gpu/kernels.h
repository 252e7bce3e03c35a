// From a launch to its kernel, and from a team's number to its work. nvcc compiles this text for
// CUDA, and the host's compiler for the tests' simulated device.
#pragma once

#include "backend/gpu/compact_kernels.h"
#include "backend/gpu/rule_kernels.h"

namespace shardwise::gpu {

struct WithoutRule {
  template <class Gpu, class Job>
  static SHARDWISE_MATH void run(const Job& job, Range range) {
    gpu::run<Gpu>(job, range);
  }
};

/// All that team number `team` does. There is one team for each of the batch's chunks.
template <class Gpu, class Kernel, class Job>
SHARDWISE_MATH void run_team(const Batch<Job>& batch, std::uint32_t team) {
  int index = 0;
  for (int last = batch.count - 1; index < last;) {
    const int middle = (index + last) / 2;
    if (batch.chunk_ends[middle] <= team) {
      index = middle + 1;
    } else {
      last = middle;
    }
  }
  const Job& job = batch.jobs[index];
  const std::int64_t begin = (team - (index == 0 ? 0 : batch.chunk_ends[index - 1])) * kChunkSize;
  Kernel::template run<Gpu>(job, Range{begin, smaller(kChunkSize, job.extent.size - begin)});
}

template <class Gpu, class Job>
void start_kernel(const Gpu& gpu, const Batch<Job>& batch) {
  gpu.template start<WithoutRule>(batch);
}

template <class Gpu, class R>
void start_rule_kernel(const Gpu& gpu, const RuleBatch& launch) {
  using Sample = Element<Gpu, 1>;
  if constexpr (requires(const R rule, Sample e) { rule.apply(e); }) {
    if (launch.phase == Phase::kApply) gpu.template start<Apply<R>>(launch.batch);
  }
  if constexpr (requires(const R rule, Sample e) { rule.measure(e); }) {
    if (launch.phase == Phase::kMeasure) gpu.template start<Measure<R>>(launch.batch);
  }
  if constexpr (LayerwiseRule<R>) {
    if (launch.phase == Phase::kTrust) gpu.template start<Trust<R>>(launch.batch);
  }
  if constexpr (requires(const R rule, Sample e) { rule.candidate(e); }) {
    if (launch.phase == Phase::kMaximum) gpu.template start<Maximum<R>>(launch.batch);
  }
}

template <class Gpu>
void start_kernel(const Gpu& gpu, const RuleBatch& launch) {
  with_known_rule(launch.example,
                  [&]<class R>(const R& /*rule*/) { start_rule_kernel<Gpu, R>(gpu, launch); });
}

/// Calls `gpu.start<Kernel>(batch)`, which is to run_team() every chunk.
template <class Gpu>
void dispatch(const Gpu& gpu, const Launch& launch) {
  std::visit([&](const auto& batch) { start_kernel(gpu, batch); }, launch);
}

}  // namespace shardwise::gpu
