#include <algorithm>

#include "backend/backend.h"
#include "backend/cpu/compact_kernels.h"
#include "backend/cpu/host_memory.h"
#include "backend/cpu/int8_kernels.h"
#include "backend/cpu/kernels.h"
#include "util/lists.h"
#include "util/text.h"

namespace shardwise {
namespace {

/// A thread does one chunk at a time.
struct Chunk {
  std::size_t job = 0;
  Range range;
};

constexpr std::int64_t kChunkSize = 512 * kBlock;

void measure_kernel(const UpdateSpan& span, Range range, NormSums& sums) {
  (span.compact.any() ? cpu::measure_compact : cpu::kernels().measure)(span, range, sums);
}

void apply_kernel(const UpdateSpan& span, Range range) {
  (span.compact.any() ? cpu::apply_compact : cpu::kernels().apply)(span, range);
}

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(int threads) : threads_(threads) {}

  [[nodiscard]] std::string describe() const override {
    return concat("CPU, ", cpu::kernels().target, ", ", counted(threads_, "thread"));
  }

  TensorView allocate(DType dtype, std::int64_t size) override {
    return allocate_host(dtype, size);
  }

  void copy(std::span<const Copy> copies) override { run(copies, cpu::kernels().copy); }
  void add(std::span<const Sum> sums) override { run(sums, cpu::kernels().add); }
  void apply(std::span<const UpdateSpan> spans) override { run(spans, apply_kernel); }
  void quantize(std::span<const Quantize> jobs) override { run(jobs, cpu::kernels().quantize); }
  void refresh_masters(std::span<const Copy> masters) override {
    run(masters, cpu::kernels().refresh_master);
  }

  void scale(std::span<const TensorView> views, float factor) override {
    const auto kernel = cpu::kernels().scale;
    run(views, [&](const TensorView& view, Range range) { kernel(view, factor, range); });
  }

  void encode_int8(std::span<const Int8Encode> jobs) override { run(jobs, cpu::encode_int8); }
  void add_int8(std::span<const Int8Sum> sums) override { run(sums, cpu::add_int8); }

  void clamp(std::span<const Clamp> jobs) override { run(jobs, cpu::kernels().clamp); }

  std::vector<ExactSum> squares(std::span<const TensorView> views) override {
    return collect(views, cpu::kernels().sum_squares);
  }

  std::vector<ExactSum> sum_terms(std::span<const NormPart> parts) override {
    return collect(parts, cpu::kernels().sum_terms);
  }

  std::vector<std::uint32_t> largest_keys(std::span<const NormPart> parts) override {
    return collect(parts, cpu::kernels().largest_key);
  }

  void add_squares(std::span<const SquaresInto> jobs) override {
    const std::vector<ExactSum> found = squares(mapped(jobs, &SquaresInto::values));
    for (std::size_t i = 0; i < jobs.size(); ++i) *jobs[i].total += found[i];
  }

  void measure(std::span<const UpdateSpan> spans) override {
    const std::vector<NormSums> found = collect(spans, measure_kernel);
    for (std::size_t i = 0; i < spans.size(); ++i) combine(spans[i].norms->squares, found[i]);
  }

  void find_trust(std::span<const UpdateSpan> tensors) override {
    for (const UpdateSpan& tensor : tensors) {
      with_known_rule(tensor.rule, [&]<class R>(const R& rule) {
        if constexpr (LayerwiseRule<R>)
          tensor.norms->trust = trust_from(rule, tensor.norms->squares);
      });
    }
  }

  std::vector<float> maxima(std::span<const UpdateSpan> spans) override {
    return collect(spans, cpu::kernels().maximum);
  }

  std::vector<ExactSum> add_signs(std::span<const SignSum> sums) override {
    return collect(sums, cpu::kernels().add_signs);
  }

 private:
  template <class Job>
  [[nodiscard]] std::vector<Chunk> cut(std::span<const Job> jobs) const {
    const bool is_cached =
        sum_over(jobs, [](const Job& j) { return size_of(j); }) <= kCachedElements;
    std::vector<Chunk> chunks;
    for (std::size_t job = 0; job < jobs.size(); ++job) {
      const std::int64_t size = size_of(jobs[job]);
      // Under the static schedule, each thread needs an equal part of a large job.
      const std::int64_t step = is_cached && size > kChunkSize
                                    ? round_up(size, threads_ * kBlock) / threads_
                                    : kChunkSize;
      for (std::int64_t at = 0; at < size; at += step) {
        chunks.push_back({job, {at, std::min(step, size - at)}});
      }
    }
    return chunks;
  }

  template <class Work>
  void in_parallel(const std::vector<Chunk>& chunks, const Work& work) const {
    const std::int64_t elements = sum_over(chunks, [](const Chunk& c) { return c.range.size; });
    if (threads_ == 1 || elements <= kChunkSize) {
      for (std::size_t i = 0; i < chunks.size(); ++i) work(i);
      return;
    }
    // The count is given here because launchers set OMP_NUM_THREADS to 1.
    if (elements <= kCachedElements) {
      // The schedule is static so that a second pass finds each chunk in its own thread's cache.
#pragma omp parallel for num_threads(threads_) schedule(static, 1)
      for (std::size_t i = 0; i < chunks.size(); ++i) work(i);
      return;
    }
#pragma omp parallel for num_threads(threads_) schedule(dynamic)
    for (std::size_t i = 0; i < chunks.size(); ++i) work(i);
  }

  template <class Job, class Kernel>
  void run(std::span<const Job> jobs, const Kernel& kernel) const {
    const std::vector<Chunk> chunks = cut(jobs);
    in_parallel(chunks, [&](std::size_t i) { kernel(jobs[chunks[i].job], chunks[i].range); });
  }

  /// Returns one result for each job.
  template <class Job, class Result>
  [[nodiscard]] std::vector<Result> collect(std::span<const Job> jobs,
                                            void (*kernel)(const Job&, Range, Result&)) const {
    const std::vector<Chunk> chunks = cut(jobs);
    std::vector<Result> by_chunk(chunks.size());
    in_parallel(chunks, [&](std::size_t i) {
      Result result{};  // On the stack, so that threads share no cache line.
      kernel(jobs[chunks[i].job], chunks[i].range, result);
      by_chunk[i] = result;
    });
    std::vector<Result> by_job(jobs.size());
    for (std::size_t i = 0; i < chunks.size(); ++i) combine(by_job[chunks[i].job], by_chunk[i]);
    return by_job;
  }

  int threads_;
};

}  // namespace

std::unique_ptr<Backend> make_cpu_backend(int threads) {
  return std::make_unique<CpuBackend>(threads);
}

}  // namespace shardwise
