#include <algorithm>
#include <cstring>
#include <map>

#include "backend/gpu/gpu_backend.h"
#include "util/lists.h"

namespace shardwise::gpu {
namespace {

constexpr std::int64_t kWidestLoad = kPackSize * sizeof(float);

Array array_of(const TensorView& view) { return {view.data, view.dtype}; }

bool is_aligned(const Array& array) {
  return reinterpret_cast<std::uintptr_t>(array.data) % (kPackSize * item_size(array.dtype)) == 0;
}

Extent extent_of(std::int64_t size, std::initializer_list<Array> arrays) {
  return {size, std::ranges::all_of(arrays, is_aligned)};
}

/// Returns a job whose first array is `view`, and whose other fields are `rest`.
template <class Job>
Job job_on(const TensorView& view, const auto&... rest) {
  return {extent_of(view.size, {array_of(view)}), array_of(view), rest...};
}

template <class Job>
Job job_between(const Copy& copy) {
  const Array to = array_of(copy.to);
  const Array from = array_of(copy.from);
  return {extent_of(copy.to.size, {to, from}), to, from};
}

SignWords words_of(const Signs& signs) {
  const std::size_t skipped = reinterpret_cast<std::uintptr_t>(signs.bits.data) % 4;
  void* words = static_cast<std::byte*>(signs.bits.data) - skipped;
  return {static_cast<std::uint32_t*>(words), signs.first + 8 * static_cast<std::int64_t>(skipped),
          signs.scale};
}

Int8Arrays arrays_of(const Int8Blocks& blocks) {
  return {static_cast<std::int8_t*>(blocks.codes.data),
          static_cast<std::uint16_t*>(blocks.scales.data)};
}

MoveJob move_of(const Copy& copy) {
  const std::int64_t bytes = copy.to.bytes();
  return {extent_of((bytes + 3) / 4, {{copy.to.data}, {copy.from.data}}), copy.to.data,
          copy.from.data, bytes};
}

RuleJob job_of(const UpdateSpan& span, Phase phase, float* largest) {
  RuleJob job{.weight = array_of(span.weight),
              .gradient = array_of(span.gradient),
              .master = span.master,
              .gradient_scale = span.gradient_scale,
              .norms = span.norms,
              .largest = largest};
  job.extent = extent_of(phase == Phase::kTrust ? 1 : span.weight.size,
                         {job.weight, job.gradient, {job.master}});
  const StateMask touched = state_use(span.rule, phase).touched;
  for (std::size_t i = 0; i < kMaxState; ++i) {
    if (touched[i]) job.state[i] = span.state[i];
    job.extent.aligned &= is_aligned({job.state[i]});
  }
  with_known_rule(span.rule, [&]<class R>(const R& rule) {
    static_assert(std::is_trivially_copyable_v<R>);
    std::memcpy(job.rule.data(), &rule, sizeof(R));
  });
  return job;
}

CompactJob compact_job_of(const UpdateSpan& span, Phase phase) {
  return {job_of(span, phase, nullptr), span.compact,
          static_cast<int>(std::get<const AnyRule*>(span.rule)->index()),
          static_cast<std::uint32_t>(state_use(span.rule, phase).written.to_ulong()),
          static_cast<std::uint32_t>(span.begin / kScaleGroup)};
}

/// The result is equal for rules of one type.
std::pair<std::size_t, std::size_t> type_of(RuleOrPass rule) {
  return {rule.index(), std::visit([](const auto* any) { return any->index(); }, rule)};
}

/// Cuts sums into launches of at most kMostTerms terms each. `make(index, terms)` gives a sum's
/// job, and `launch(jobs)` starts one launch, which must end before the next begins.
template <class AnySum, class Make, class Launcher>
void in_launches(std::span<const AnySum> sums, const Make& make, const Launcher& launch) {
  for (std::size_t done = 0;; done += kMostTerms) {
    std::vector<decltype(make(0, std::span(sums.front().terms)))> jobs;
    for (std::size_t i = 0; i < sums.size(); ++i) {
      const std::span terms(sums[i].terms);
      if (done > 0 && done >= terms.size()) continue;
      const std::size_t count = std::min<std::size_t>(kMostTerms, terms.size() - done);
      auto& job = jobs.emplace_back(make(i, terms.subspan(done, count)));
      job.count = static_cast<int>(count);
      job.restart = sums[i].restart && done == 0;
    }
    if (jobs.empty()) return;
    launch(jobs);
  }
}

class KernelBackend final : public Backend {
 public:
  explicit KernelBackend(Accelerator& accelerator) : accelerator_(accelerator) {}

  [[nodiscard]] std::string describe() const override { return accelerator_.describe(); }

  TensorView allocate(DType dtype, std::int64_t size) override {
    // Even an empty tensor gets an address, which tells its GPU; and bits are changed in words.
    const std::int64_t bytes =
        round_up(std::max<std::int64_t>(size * item_size(dtype), 1), kWidestLoad);
    const std::shared_ptr<void> memory = accelerator_.allocate(bytes);
    zero({memory.get(), bytes, DType::kByte});
    return {memory.get(), size, dtype, Device::kCuda, memory};
  }

  void copy(std::span<const Copy> copies) override {
    std::vector<MoveJob> moves;
    std::vector<ConvertJob> conversions;
    for (const Copy& copy : copies) {
      if (copy.from.data == nullptr || copy.from.dtype == copy.to.dtype) {
        moves.push_back(move_of(copy));
      } else {
        conversions.push_back(job_between<ConvertJob>(copy));
      }
    }
    launch(moves);
    launch(conversions);
  }

  void add(std::span<const Sum> sums) override {
    const auto make = [&](std::size_t index, std::span<const TensorView> terms) {
      auto job = job_on<SumJob>(sums[index].total);
      std::ranges::transform(terms, job.terms.begin(), array_of);
      job.extent.aligned &= std::ranges::all_of(job.terms, is_aligned);
      return job;
    };
    in_launches(sums, make, [&](const auto& jobs) { launch(jobs); });
  }

  void scale(std::span<const TensorView> views, float factor) override {
    launch(mapped(views, [&](const TensorView& view) { return job_on<ScaleJob>(view, factor); }));
  }

  void clamp(std::span<const Clamp> jobs) override {
    launch(mapped(jobs, [](const Clamp& job) { return job_on<ClampJob>(job.values, job.bounds); }));
  }

  std::vector<ExactSum> squares(std::span<const TensorView> views) override {
    return result_of_each<ExactSum>(
        views, [](const TensorView& view, ExactSum* sum) { return job_on<SquaresJob>(view, sum); });
  }

  std::vector<ExactSum> sum_terms(std::span<const NormPart> parts) override {
    return result_of_each<ExactSum>(parts, [](const NormPart& part, ExactSum* sum) {
      return job_on<TermsJob>(part.values, part.term, sum);
    });
  }

  std::vector<std::uint32_t> largest_keys(std::span<const NormPart> parts) override {
    return result_of_each<std::uint32_t>(parts, [](const NormPart& part, std::uint32_t* key) {
      return job_on<KeyJob>(part.values, part.term, key);
    });
  }

  void refresh_masters(std::span<const Copy> masters) override {
    launch(mapped(masters, job_between<RefreshJob>));
  }

  void add_squares(std::span<const SquaresInto> jobs) override {
    launch(mapped(jobs, [](const auto& job) { return job_on<SquaresJob>(job.values, job.total); }));
  }

  void measure(std::span<const UpdateSpan> spans) override { run_rules(spans, Phase::kMeasure); }
  void find_trust(std::span<const UpdateSpan> spans) override { run_rules(spans, Phase::kTrust); }
  void apply(std::span<const UpdateSpan> spans) override { run_rules(spans, Phase::kApply); }

  std::vector<float> maxima(std::span<const UpdateSpan> spans) override {
    return results<float>(spans.size(),
                          [&](float* largest) { run_rules(spans, Phase::kMaximum, largest); });
  }

  void encode_int8(std::span<const Int8Encode> jobs) override {
    launch(mapped(jobs, [](const Int8Encode& given) {
      auto job = job_on<Int8EncodeJob>(given.values, array_of(given.errors), arrays_of(given.into));
      job.extent.aligned &= is_aligned(job.errors) && is_aligned(array_of(given.into.codes));
      return job;
    }));
  }

  void add_int8(std::span<const Int8Sum> sums) override {
    const auto make = [&](std::size_t index, std::span<const Int8Blocks> terms) {
      auto job = job_on<Int8SumJob>(sums[index].total);
      std::ranges::transform(terms, job.terms.begin(), arrays_of);
      for (const Int8Blocks& term : terms) job.extent.aligned &= is_aligned(array_of(term.codes));
      return job;
    };
    in_launches(sums, make, [&](const auto& jobs) { launch(jobs); });
  }

  void quantize(std::span<const Quantize> jobs) override {
    launch(mapped(jobs,
                  [](const auto& q) { return job_on<QuantizeJob>(q.values, words_of(q.into)); }));
  }

  std::vector<ExactSum> add_signs(std::span<const SignSum> sums) override {
    return results<ExactSum>(sums.size(), [&](ExactSum* squares) {
      const auto make = [&](std::size_t index, std::span<const Signs> terms) {
        const SignSum& sum = sums[index];
        auto job = job_on<SignSumJob>(sum.total);
        std::ranges::transform(terms, job.terms.begin(), words_of);
        if (&terms.back() == &sum.terms.back()) job.squares = squares + index;
        return job;
      };
      in_launches(sums, make, [&](const auto& jobs) { launch(jobs); });
    });
  }

 private:
  /// Has `fill` launch kernels on `count` zeros in device memory, and waits for what they leave.
  template <class Result, class Fill>
  std::vector<Result> results(std::size_t count, const Fill& fill) {
    std::vector<Result> all(count);
    if (all.empty()) return all;
    const std::span bytes = std::as_writable_bytes(std::span(all));
    const TensorView memory = allocate(DType::kByte, std::ssize(bytes));
    fill(static_cast<Result*>(memory.data));
    accelerator_.read(bytes, memory.data);
    return all;
  }

  /// Launches `make(item, result)` for each item, and returns the results.
  template <class Result, class Item, class Make>
  std::vector<Result> result_of_each(std::span<const Item> items, const Make& make) {
    return results<Result>(items.size(), [&](Result* next) {
      launch(mapped(items, [&](const Item& item) { return make(item, next++); }));
    });
  }

  void run_rules(std::span<const UpdateSpan> spans, Phase phase, float* maxima = nullptr) {
    std::map<std::pair<std::size_t, std::size_t>, std::pair<RuleOrPass, std::vector<RuleJob>>>
        types;
    std::vector<CompactJob> compact;
    for (std::size_t i = 0; i < spans.size(); ++i) {
      if (spans[i].compact.any()) {
        compact.push_back(compact_job_of(spans[i], phase));
        continue;
      }
      auto& [example, jobs] = types[type_of(spans[i].rule)];
      example = spans[i].rule;
      jobs.push_back(job_of(spans[i], phase, maxima == nullptr ? nullptr : maxima + i));
    }
    if (phase == Phase::kMeasure) {
      launch(mapped(compact, [](const CompactJob& job) { return CompactMeasureJob{job}; }));
    } else {
      launch(mapped(compact, [](const CompactJob& job) { return CompactApplyJob{job}; }));
    }
    for (const auto& [type, alike] : types) {
      launch(alike.second, [&, example = alike.first](const Batch<RuleJob>& batch) {
        return RuleBatch{batch, example, phase};
      });
    }
  }

  template <class Job, class Wrap = std::identity>
  void launch(const std::vector<Job>& jobs, const Wrap& wrap = {}) {
    Batch<Job> batch;
    for (const Job& job : jobs) {
      if (job.extent.size > 0) batch.push(job);
      if (batch.count < Batch<Job>::kCapacity) continue;
      accelerator_.launch(wrap(batch));
      batch.count = 0;
    }
    if (batch.count > 0) accelerator_.launch(wrap(batch));
  }

  Accelerator& accelerator_;
};

}  // namespace

std::unique_ptr<Backend> make_kernel_backend(Accelerator& accelerator) {
  return std::make_unique<KernelBackend>(accelerator);
}

}  // namespace shardwise::gpu
