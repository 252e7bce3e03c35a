#include <algorithm>

#include "backend/backend.h"
#include "backend/cpu/host_memory.h"
#include "backend/cpu/kernels.h"
#include "util/text.h"

namespace shardwise {
namespace {

/// What one thread does at a time.
struct Chunk {
  std::size_t job = 0;
  Range range;
};

constexpr std::int64_t kChunkSize = 512 * kBlock;

std::int64_t size_of(const TensorView& view) { return view.size; }
std::int64_t size_of(const Copy& copy) { return copy.to.size; }
std::int64_t size_of(const Sum& sum) { return sum.total.size; }
std::int64_t size_of(const Quantize& job) { return job.values.size; }
std::int64_t size_of(const SignSum& sum) { return sum.total.size; }
std::int64_t size_of(const UpdateSpan& span) { return span.weight.size; }

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(int threads) : threads_(threads) {}

  [[nodiscard]] std::string describe() const override {
    return concat("CPU, ", cpu::target_name(), ", ", counted(threads_, "thread"));
  }

  TensorView allocate(DType dtype, std::int64_t size) override {
    return allocate_host(dtype, size);
  }

  void copy(std::span<const Copy> copies) override { run(copies, cpu::copy); }
  void add(std::span<const Sum> sums) override { run(sums, cpu::add); }
  void apply(std::span<const UpdateSpan> spans) override { run(spans, cpu::apply); }
  void refresh_masters(std::span<const Copy> masters) override {
    run(masters, cpu::refresh_master);
  }

  void scale(std::span<const TensorView> views, float factor) override {
    run(views, [&](const TensorView& view, Range range) { cpu::scale(view, factor, range); });
  }

  ExactSum sum_squares(std::span<const TensorView> views) override {
    ExactSum total;
    for (const auto& [job, sum] : collect<ExactSum>(views, cpu::sum_squares)) total += sum;
    return total;
  }

  std::vector<NormSums> measure(std::span<const UpdateSpan> spans) override {
    std::vector<NormSums> totals(spans.size());
    for (const auto& [job, sums] : collect<NormSums>(spans, cpu::measure)) totals[job] += sums;
    return totals;
  }

  std::vector<float> maxima(std::span<const UpdateSpan> spans) override {
    std::vector<float> largest(spans.size());
    for (const auto& [job, value] : collect<float>(spans, cpu::maximum)) {
      largest[job] = std::max(largest[job], value);
    }
    return largest;
  }

  void quantize(std::span<const Quantize> jobs) override { run(jobs, cpu::quantize); }

  std::vector<ExactSum> add_signs(std::span<const SignSum> sums) override {
    std::vector<ExactSum> squares(sums.size());
    for (const auto& [job, sum] : collect<ExactSum>(sums, cpu::add_signs)) squares[job] += sum;
    return squares;
  }

 private:
  template <class Job>
  static std::vector<Chunk> cut(std::span<const Job> jobs) {
    std::vector<Chunk> chunks;
    for (std::size_t job = 0; job < jobs.size(); ++job) {
      const std::int64_t size = size_of(jobs[job]);
      for (std::int64_t at = 0; at < size; at += kChunkSize) {
        chunks.push_back({job, {at, std::min(kChunkSize, size - at)}});
      }
    }
    return chunks;
  }

  template <class Work>
  void in_parallel(const std::vector<Chunk>& chunks, const Work& work) const {
    std::int64_t elements = 0;
    for (const Chunk& chunk : chunks) elements += chunk.range.size;
    if (threads_ == 1 || elements <= kChunkSize) {
      for (std::size_t i = 0; i < chunks.size(); ++i) work(i);
      return;
    }
    // The count is given here because launchers set OMP_NUM_THREADS to 1.
    if (elements <= kCachedElements) {
      // In fixed turns, so that a second pass finds each chunk in its own thread's cache.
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

  /// Each chunk's result, with the index of its job.
  template <class Result, class Job, class Kernel>
  [[nodiscard]] std::vector<std::pair<std::size_t, Result>> collect(std::span<const Job> jobs,
                                                                    const Kernel& kernel) const {
    const std::vector<Chunk> chunks = cut(jobs);
    std::vector<std::pair<std::size_t, Result>> results(chunks.size());
    in_parallel(chunks, [&](std::size_t i) {
      Result result{};  // On the stack, so that threads share no cache line.
      kernel(jobs[chunks[i].job], chunks[i].range, result);
      results[i] = {chunks[i].job, result};
    });
    return results;
  }

  int threads_;
};

}  // namespace

std::unique_ptr<Backend> make_cpu_backend(int threads) {
  return std::make_unique<CpuBackend>(threads);
}

}  // namespace shardwise
