// Every job gives the CPU back end's bits on a GPU, with state on the device or on the host.
#include <cmath>
#include <limits>

#include "backend/device_array.h"
#include "backend/gpu/gpu_backend.h"
#include "support/gpu_test.h"
#include "support/numbers.h"
#include "support/rule_cases.h"

namespace shardwise::test {
namespace {

/// Around a pack, a block, a tile and a chunk.
constexpr std::array<std::int64_t, 11> kSizes = {0,    1,    3,    4,    127, 129,
                                                 1027, 2048, 2177, 8192, 8323};

/// Makes the same tensors for any back end, and records what becomes of them.
class Bench {
 public:
  explicit Bench(Backend& backend) : backend_(backend) {}

  Backend* operator->() const { return &backend_; }

  TensorView tensor(const Values& values, DType dtype, int misalignment = 0) {
    return watched_.emplace_back(make_tensor(values, dtype, misalignment));
  }

  TensorView tensor(std::int64_t size, DType dtype, int misalignment = 0) {
    return tensor(random_values(random_, size), dtype, misalignment);
  }

  /// Not negative, and wherever the back end keeps state.
  TensorView state(std::int64_t size, int misalignment = 0) {
    std::vector<float> values(size);
    for (float& value : values) value = static_cast<float>(std::abs(random_.uniform()));
    const TensorView all = backend_.allocate_state(DType::kFloat32, misalignment + size);
    overwrite(watched_.emplace_back(all.slice(misalignment, size)),
              std::as_bytes(std::span(values)));
    return watched_.back();
  }

  void record(double number) { numbers_.push_back(std::isnan(number) ? -1 : number); }

  std::pair<Bits, Values> outcome() {
    backend_.finish();
    return {bits_of(watched_), numbers_};
  }

 private:
  Backend& backend_;
  Random random_{7};
  std::vector<TensorView> watched_;
  Values numbers_;
};

class GpuKernels : public GpuTest {
 protected:
  static void expect_cpus_bits(const std::function<void(Bench&)>& scenario) {
    const auto outcome_on = [&](const std::unique_ptr<Backend>& backend) {
      Bench bench(*backend);
      scenario(bench);
      return bench.outcome();
    };
    const auto expected = on_cpu([&] { return outcome_on(make_cpu_backend(1)); });
    for (const bool offload : {false, true}) {
      // So small that jobs are cut, and every buffer is used many times.
      constexpr std::int64_t kPinned = 3000;
      const auto actual = on_gpu([&] {
        return outcome_on(gpu::make_backend(gpu::platform().open(0), 1, offload, kPinned));
      });
      EXPECT_TRUE(actual.first == expected.first) << "offload: " << offload;
      EXPECT_EQ(actual.second, expected.second) << "offload: " << offload;
    }
  }

  /// Calls `make(size, dtype, misalignment)` for more jobs than fit one launch.
  template <class Make>
  static auto jobs_of(const Make& make) {
    std::vector<decltype(make(0, DType::kFloat32, 0))> jobs;
    for (const std::int64_t size : kSizes) {
      for (const DType dtype : kFloatingTypes) {
        for (const int misalignment : {0, 1}) jobs.push_back(make(size, dtype, misalignment));
      }
    }
    return jobs;
  }
};

TEST_P(GpuKernels, CopyConvertAndClear) {
  expect_cpus_bits([](Bench& b) {
    b->copy(jobs_of([&](auto n, DType d, int m) {
      return Copy{b.tensor(n, d), b.tensor(n, d, m)};
    }));
    b->copy(jobs_of([&](auto n, DType d, int m) { return Copy{b.tensor(n, d, m), b.state(n)}; }));
    b->copy(jobs_of([&](auto n, DType d, int m) { return Copy{b.state(n, m), b.tensor(n, d)}; }));
    b->copy(jobs_of([&](auto n, DType d, int m) { return Copy{b.tensor(n, d, m), {}}; }));
    b->copy(jobs_of([&](auto n, DType, int m) { return Copy{b.state(n, m), {}}; }));
  });
}

TEST_P(GpuKernels, RoundEveryTieAndEdge) {
  for (const DType dtype : kHalfTypes) {
    Values edges = {std::numeric_limits<float>::max(), std::numeric_limits<float>::denorm_min()};
    for (int bits = 0; bits < 0xFFFF; ++bits) {
      const double low = decode(bits, dtype);
      const double high = decode(bits + 1, dtype);
      if (!std::isnan(low)) edges.push_back(low);
      if (!std::isnan(low + high)) edges.push_back((low + high) / 2);
    }
    expect_cpus_bits([&](Bench& b) {
      const TensorView narrow = b.tensor(std::ssize(edges), dtype);
      b->copy(std::array{Copy{narrow, b.tensor(edges, DType::kFloat32)}});
      b->copy(std::array{Copy{b.tensor(narrow.size, DType::kFloat32), narrow}});
    });
  }
}

TEST_P(GpuKernels, AddAnyNumberOfTermsFromLeftToRight) {
  expect_cpus_bits([](Bench& b) {
    int turn = 0;
    b->add(jobs_of([&](auto size, DType dtype, int misalignment) {
      Sum sum{b.state(size), {}, /*restart=*/++turn % 4 < 2};
      for (int term = 0; term < std::array{0, 1, 3, 8, 17}[turn % 5]; ++term) {
        sum.terms.push_back(b.tensor(size, dtype, term == 2 ? misalignment : 0));
      }
      return sum;
    }));
  });
}

TEST_P(GpuKernels, ScaleAndSumSquares) {
  expect_cpus_bits([](Bench& b) {
    const auto views = jobs_of([&](auto size, DType dtype, int misalignment) {
      return dtype == DType::kFloat32 ? b.tensor(size, dtype, misalignment) : b.state(size);
    });
    b->scale(views, 0.3F);
    b.record(b->sum_squares(views).value());
    for (const TensorView& view : views) b.record(b->sum_squares({&view, 1}).value());
  });
}

TEST_P(GpuKernels, ClampAndTakeNormsOfAnyOrder) {
  expect_cpus_bits([](Bench& b) {
    auto views = jobs_of([&](auto size, DType dtype, int misalignment) {
      return dtype == DType::kFloat32 ? b.tensor(size, dtype, misalignment) : b.state(size);
    });
    const auto parts = [&](float order) {
      return mapped(views, [&](const TensorView& v) {
        return NormPart{v, {{-0.5, 0.7}, 3, order}};
      });
    };
    b->clamp(mapped(views, [](const TensorView& view) { return Clamp{view, {-0.8, 0.9}}; }));
    views.push_back(make_tensor(Values{1, std::nan(""), -HUGE_VAL}, DType::kFloat32));
    for (const ExactSum& sum : b->squares(views)) b.record(sum.value());
    for (const float order : {0.0F, -2.7F}) {
      for (const ExactSum& sum : b->sum_terms(parts(order))) b.record(sum.value());
    }
    for (const float order : {HUGE_VALF, -HUGE_VALF}) {
      for (const std::uint32_t key : b->largest_keys(parts(order))) b.record(key);
    }
  });
}

TEST_P(GpuKernels, SumSquaresOfAnySizeAndKeepWhatIsNotFinite) {
  expect_cpus_bits([](Bench& b) {
    for (const double odd : {1e-22, 1e18, 1e30, HUGE_VAL, std::nan("")}) {
      Values values(20'000, 1e-21);
      values[9000] = values[19'999] = odd;
      b.record(b->sum_squares(std::array{make_tensor(values, DType::kFloat32)}).value());
    }
  });
}

TEST_P(GpuKernels, RefreshOnlyTheMastersThatDoNotRoundToTheirWeights) {
  expect_cpus_bits([](Bench& b) {
    b->refresh_masters(jobs_of([&](auto size, DType dtype, int misalignment) {
      Copy job{b.state(size),
               b.tensor(size, dtype == DType::kFloat32 ? DType::kBFloat16 : dtype, misalignment)};
      b->copy(std::array{Copy{job.from.slice(0, size / 2), job.to.slice(0, size / 2)}});
      return job;
    }));
  });
}

void run_rules(Bench& b, std::span<const AnyRule> rules, std::vector<UpdateSpan> spans) {
  std::ranges::reverse(spans);  // So that every rule gets a large one.
  for (std::size_t i = 0; i < spans.size(); ++i) spans[i].rule = &rules[i % rules.size()];
  const DeviceArray<LayerNorms> norms(*b.operator->(), spans.size());
  std::vector<UpdateSpan> adapting;
  for (UpdateSpan& span : spans) {
    if (!adapts(*std::get<0>(span.rule))) continue;
    span.norms = norms.at(adapting.size());
    adapting.push_back(span);
  }
  b->measure(adapting);
  b->find_trust(adapting);
  b->apply(spans);
  for (const LayerNorms& found : norms.read()) {
    for (const ExactSum& sum : found.squares) b.record(sum.value());
    b.record(found.trust);
  }
}

TEST_P(GpuKernels, RunEveryRuleInOneCall) {
  std::vector<AnyRule> rules;
  for (const RuleCase& rule : rule_cases()) {
    const RuleKind& kind = RuleKind::named(rule.rule);
    for (const StepCounts& counts : {StepCounts{1, 1, 0}, StepCounts{12, 12, 1}}) {
      rules.push_back(kind.make(Settings(kind.settings, rule.settings), counts));
    }
  }
  const auto run = [](Bench& b, std::span<const AnyRule> some) {
    run_rules(b, some, jobs_of([&](auto size, DType dtype, int misalignment) {
                UpdateSpan span{.weight = b.tensor(size, dtype, misalignment),
                                .gradient = b.state(size),
                                .gradient_scale = 0.7F};
                if (dtype != DType::kFloat32) span.master = static_cast<float*>(b.state(size).data);
                for (std::size_t i = 0; i < 4; ++i)
                  span.state[i] = static_cast<float*>(b.state(size).data);
                return span;
              }));
  };
  expect_cpus_bits([&](Bench& b) {
    run(b, std::span(rules).last(1));  // One type for all, so that launches fill up.
    for (std::size_t first = 0; first < rules.size(); first += 31)
      run(b, std::span(rules).subspan(first));
  });
}

TEST_P(GpuKernels, PackAndAddSignsFromAnyBit) {
  expect_cpus_bits([](Bench& b) {
    const TensorView words = b.state(5000);
    const TensorView bits{static_cast<std::byte*>(words.data) + 1, words.bytes() - 1, DType::kByte,
                          words.device};
    std::int64_t next = 3;
    std::vector<Quantize> jobs = jobs_of([&](auto size, DType /*dtype*/, int misalignment) {
      Quantize job{b.state(size, misalignment), {bits, std::exchange(next, next + size), 0.5F}};
      return job;
    });
    for (int turn = 0; turn < 2; ++turn) b->quantize(jobs);  // The second sees both signs.

    int turn = 0;
    const auto sums = jobs_of([&](auto size, DType /*dtype*/, int misalignment) {
      SignSum sum{b.state(size, misalignment), {}, /*restart=*/++turn % 4 < 2};
      for (int term = 0; term < std::array{1, 2, 8, 9, 3}[turn % 5]; ++term) {
        sum.terms.push_back({bits, 1001 * term + turn, 0.1F * static_cast<float>(term + 1)});
      }
      return sum;
    });
    for (const ExactSum& squares : b->add_signs(sums)) b.record(squares.value());
  });
}

SHARDWISE_ON_EVERY_GPU(GpuKernels);

}  // namespace
}  // namespace shardwise::test
