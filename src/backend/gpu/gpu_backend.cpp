#include "backend/gpu/gpu_backend.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "backend/gpu/operands.h"
#include "backend/gpu/pinned_pipeline.h"
#include "layout/layout.h"
#include "util/text.h"

namespace shardwise::gpu {
namespace {

class GpuBackend final : public Backend {
 public:
  GpuBackend(std::unique_ptr<Accelerator> accelerator, int threads, bool offload,
             std::int64_t pinned_bytes)
      : accelerator_(std::move(accelerator)),
        device_(make_kernel_backend(*accelerator_)),
        host_(make_cpu_backend(threads)),
        offload_(offload),
        pipeline_(*accelerator_, pinned_bytes) {}

  [[nodiscard]] std::string describe() const override {
    if (!offload_) return device_->describe();
    return concat("update on ", host_->describe(), "\nmessages on ", device_->describe());
  }

  [[nodiscard]] bool offloads() const override { return offload_; }

  TensorView allocate(DType dtype, std::int64_t size) override {
    return device_->allocate(dtype, size);
  }

  TensorView allocate_state(DType dtype, std::int64_t size) override {
    return (offload_ ? host_ : device_)->allocate(dtype, size);
  }

  void finish() override {
    abandoning_on_error([&] { pipeline_.finish(); });
  }

  Pending mark() override {
    return make_transfer(
        [this, mark = accelerator_->mark(Queue::kWork)] { accelerator_->wait_for(*mark); });
  }

  void copy(std::span<const Copy> copies) override {
    route(copies, Operands<Copy>{}, &Backend::copy);
  }

  void refresh_masters(std::span<const Copy> masters) override {
    route(masters, Operands<Copy>{Access::kUpdate}, &Backend::refresh_masters);
  }

  void add(std::span<const Sum> sums) override {
    const auto for_host = [](const Sum& sum) { return !is_on_device(sum.total); };
    if (!std::ranges::all_of(sums, for_host)) return route(sums, Operands<Sum>{}, &Backend::add);
    // Gradients reach the host this way, while the backward pass goes on.
    const std::vector<Sum> lighter = added_up_on_device(sums);
    run_on_host<Sum>(lighter, {}, [this](auto pieces, auto /*origins*/) { host_->add(pieces); });
  }

  void scale(std::span<const TensorView> views, float factor) override {
    const auto [on_device, on_host] = by_side(views);
    device_->scale(on_device, factor);
    host_->scale(on_host, factor);
  }

  void clamp(std::span<const Clamp> jobs) override {
    const auto [on_device, on_host] = by_side(jobs);
    device_->clamp(on_device);
    host_->clamp(on_host);
  }

  std::vector<ExactSum> squares(std::span<const TensorView> views) override {
    return collect_by_side(views, &Backend::squares);
  }

  std::vector<ExactSum> sum_terms(std::span<const NormPart> parts) override {
    return collect_by_side(parts, &Backend::sum_terms);
  }

  std::vector<std::uint32_t> largest_keys(std::span<const NormPart> parts) override {
    return collect_by_side(parts, &Backend::largest_keys);
  }

  void add_squares(std::span<const SquaresInto> jobs) override { state_side().add_squares(jobs); }

  void measure(std::span<const UpdateSpan> spans) override {
    run_rules(spans, Phase::kMeasure, &Backend::measure);
  }

  void find_trust(std::span<const UpdateSpan> tensors) override {
    state_side().find_trust(tensors);
  }

  void apply(std::span<const UpdateSpan> spans) override {
    run_rules(spans, Phase::kApply, &Backend::apply);
  }

  std::vector<float> maxima(std::span<const UpdateSpan> spans) override {
    if (!offload_) return device_->maxima(spans);
    std::vector<float> results(spans.size());
    run_on_host(spans, Operands<UpdateSpan>{Phase::kMaximum}, [&](auto pieces, auto origins) {
      const std::vector<float> found = host_->maxima(pieces);
      for (std::size_t i = 0; i < found.size(); ++i) combine(results[origins[i]], found[i]);
    });
    finish();
    return results;
  }

  void encode_int8(std::span<const Int8Encode> jobs) override { state_side().encode_int8(jobs); }
  void add_int8(std::span<const Int8Sum> sums) override { state_side().add_int8(sums); }

  // Signs are computed from state, and their messages are on the same side as it.
  void quantize(std::span<const Quantize> jobs) override { state_side().quantize(jobs); }
  std::vector<ExactSum> add_signs(std::span<const SignSum> sums) override {
    return state_side().add_signs(sums);
  }

 private:
  Backend& state_side() {
    finish();
    return offload_ ? *host_ : *device_;
  }

  static std::size_t side_of(const TensorView& view) { return is_on_device(view) ? 0 : 1; }
  static std::size_t side_of(const Clamp& job) { return side_of(job.values); }
  static std::size_t side_of(const NormPart& part) { return side_of(part.values); }

  /// Returns the jobs on the device and those on the host, without the empty ones.
  template <class Job>
  std::array<std::vector<Job>, 2> by_side(std::span<const Job> jobs) {
    std::array<std::vector<Job>, 2> sides;
    for (const Job& job : jobs) {
      if (size_of(job) > 0) sides[side_of(job)].push_back(job);
    }
    if (!sides[1].empty()) finish();
    return sides;
  }

  template <class Job, class Result>
  std::vector<Result> collect_by_side(std::span<const Job> jobs,
                                      std::vector<Result> (Backend::*call)(std::span<const Job>)) {
    const auto [on_device, on_host] = by_side(jobs);
    const std::array results = {(*device_.*call)(on_device), (*host_.*call)(on_host)};
    std::array<std::size_t, 2> taken = {};
    return mapped(jobs, [&](const Job& job) {
      return size_of(job) == 0 ? Result{} : results[side_of(job)][taken[side_of(job)]++];
    });
  }

  /// A sum that starts from zero has the same bits wherever it is taken, so many terms on the
  /// device become one before they travel.
  std::vector<Sum> added_up_on_device(std::span<const Sum> sums) {
    const auto gains = [](const Sum& sum) {
      return sum.restart && std::ranges::all_of(sum.terms, is_on_device) &&
             bytes_on(Device::kCuda, sum, {}) > item_size(DType::kFloat32);
    };
    std::vector<Sum> all(sums.begin(), sums.end());
    std::int64_t size = 0;
    for (const Sum& sum : all) size += gains(sum) ? round_up(sum.total.size, kPackSize) : 0;
    if (size == 0) return all;

    TensorView totals = device_->allocate(DType::kFloat32, size);
    std::vector<Sum> first;
    std::int64_t at = 0;
    for (Sum& sum : all) {
      if (!gains(sum)) continue;
      const TensorView total = totals.slice(at, sum.total.size);
      first.push_back({total, std::exchange(sum.terms, {total}), /*restart=*/true});
      at += round_up(total.size, kPackSize);
    }
    device_->add(first);
    return all;
  }

  template <class Job>
  void route(std::span<const Job> jobs, const Operands<Job>& operands,
             void (Backend::*call)(std::span<const Job>)) {
    std::vector<Job> on_device;
    std::vector<Job> on_host;
    for (const Job& job : jobs) {
      if (size_of(job) == 0) continue;
      (bytes_on(Device::kCpu, job, operands) > 0 ? on_host : on_device).push_back(job);
    }
    if (!on_host.empty()) {
      run_on_host<Job>(on_host, operands,
                       [&](auto pieces, auto /*origins*/) { (*host_.*call)(pieces); });
      finish();
    }
    (*device_.*call)(on_device);
  }

  void run_rules(std::span<const UpdateSpan> spans, Phase phase,
                 void (Backend::*call)(std::span<const UpdateSpan>)) {
    if (!offload_) return (*device_.*call)(spans);
    run_on_host(spans, Operands<UpdateSpan>{phase},
                [&](auto pieces, auto /*origins*/) { (*host_.*call)(pieces); });
    finish();
  }

  /// Cuts jobs at block boundaries into batches for the pinned pipeline. By finish(), `work(pieces,
  /// origins)` has seen every piece in host memory, with the index of its job.
  template <class Job, class Work>
  void run_on_host(std::span<const Job> jobs, const Operands<Job>& operands, const Work& work) {
    const auto crosses = [&](const Job& job) { return bytes_on(Device::kCuda, job, operands) > 0; };
    if (std::ranges::none_of(jobs, crosses)) {
      finish();
      std::vector<std::size_t> origins(jobs.size());
      std::iota(origins.begin(), origins.end(), 0);
      return work(jobs, std::span<const std::size_t>(origins));
    }
    abandoning_on_error([&] {
      std::vector<Job> pieces;
      std::vector<std::size_t> origins;
      const auto submit = [&] {
        pipeline_.submit(
            [work, batch = std::exchange(pieces, {}), from = std::exchange(origins, {})] {
              work(std::span(batch), std::span(from));
            });
      };
      pipeline_.begin();
      for (std::size_t i = 0; i < jobs.size(); ++i) {
        for (std::int64_t at = 0; at < size_of(jobs[i]);) {
          const std::int64_t count = elements_that_fit(jobs[i], operands, size_of(jobs[i]) - at);
          if (count == 0) {
            submit();
            continue;
          }
          pieces.push_back(through_pinned(jobs[i], operands, {at, count}));
          origins.push_back(i);
          at += count;
        }
      }
      if (!pieces.empty()) submit();
    });
  }

  /// Returns how many of the job's `left` elements fit in the current batch.
  template <class Job>
  std::int64_t elements_that_fit(const Job& job, const Operands<Job>& operands, std::int64_t left) {
    const std::int64_t width = bytes_on(Device::kCuda, job, operands);
    // There are no more views than bytes per element.
    const std::int64_t padding = width * PinnedPipeline::kPadding;
    const std::int64_t room = pipeline_.room(width * kBlock + padding) - padding;
    if (width * left <= room || width == 0) return left;
    return std::max<std::int64_t>(room, 0) / width / kBlock * kBlock;
  }

  template <class Job>
  Job through_pinned(Job job, const Operands<Job>& operands, Range range) {
    operands.skip(job, range.begin);
    operands.views(job, [&](TensorView& view, Access access) {
      if (view.data == nullptr) return;
      view = view.slice(range.begin, range.size);
      if (is_on_device(view)) view = pipeline_.add(view, access);
    });
    return job;
  }

  /// Work that waits in the pipeline may refer to a caller that an exception has unwound.
  template <class Work>
  void abandoning_on_error(const Work& work) {
    try {
      work();
    } catch (...) {
      pipeline_.abandon();
      throw;
    }
  }

  std::unique_ptr<Accelerator> accelerator_;
  std::unique_ptr<Backend> device_;
  std::unique_ptr<Backend> host_;
  bool offload_;
  PinnedPipeline pipeline_;
};

}  // namespace

std::unique_ptr<Backend> make_backend(std::unique_ptr<Accelerator> accelerator, int threads,
                                      bool offload, std::int64_t pinned_bytes) {
  return std::make_unique<GpuBackend>(std::move(accelerator), threads, offload, pinned_bytes);
}

}  // namespace shardwise::gpu
