// The CPU back end's kernels other than the rules, on every instruction set and awkward length.
#include <gmock/gmock.h>

#include <cmath>
#include <set>

#include "backend/backend.h"
#include "layout/block.h"
#include "support/numbers.h"
#include "support/reference_rules.h"
#include "support/simd_targets.h"
#include "util/text.h"

namespace shardwise::test {
namespace {

/// Makes tensors of one extent, each followed by an element that no kernel may touch.
class Bench {
 public:
  explicit Bench(Extent extent) : extent_(extent) {}

  TensorView tensor(DType dtype) {
    Values values = random_values(random_, extent_.size);
    values.push_back(kGuard);
    const TensorView all = make_tensor(values, dtype, extent_.misalignment);
    guards_.push_back(all.slice(extent_.size, 1));
    return all.slice(0, extent_.size);
  }

  void expect_guards_intact() const {
    for (const TensorView& guard : guards_) EXPECT_EQ(values_of(guard)[0], kGuard);
  }

 private:
  static constexpr double kGuard = 1024;

  Extent extent_;
  Random random_{1};
  std::vector<TensorView> guards_;
};

void everywhere(const std::function<void(Backend&, Bench&)>& check) {
  const auto backend = make_cpu_backend(1);
  for_each_simd_target([&](const std::string& target) {
    for (const Extent& extent : awkward_extents()) {
      if (testing::Test::HasFailure()) return;
      SCOPED_TRACE(concat(target, ", ", extent.size, " elements at ", extent.misalignment));
      Bench bench(extent);
      check(*backend, bench);
      bench.expect_guards_intact();
    }
  });
}

TEST(Kernels, RunOnTheInstructionSetThatATestChooses) {
  std::set<std::string> in_use;
  for_each_simd_target([&](const std::string& target) {
    in_use.insert(make_cpu_backend(1)->describe());
    RecordProperty(target, make_cpu_backend(1)->describe());
  });
#ifdef __aarch64__
  // NEON is the baseline there, and the kernels are not built for SVE.
  EXPECT_THAT(in_use, testing::Each(testing::HasSubstr("NEON")));
#else
  EXPECT_GT(in_use.size(), 1);
#endif
}

TEST(Kernels, AllocateZeros) {
  for (const std::int64_t size : {0, 1, 1 << 20}) {
    EXPECT_EQ(bits_of(make_cpu_backend(1)->allocate(DType::kFloat32, size)), Bits(size));
  }
}

TEST(Kernels, CopyConvertAndClear) {
  everywhere([](Backend& backend, Bench& bench) {
    for (const DType dtype : kFloatingTypes) {
      const std::array copies = {
          Copy{bench.tensor(dtype), bench.tensor(dtype)},
          Copy{bench.tensor(dtype), bench.tensor(DType::kFloat32)},
          Copy{bench.tensor(DType::kFloat32), bench.tensor(dtype)},
      };
      backend.copy(copies);
      for (const auto& [to, from] : copies) {
        EXPECT_EQ(bits_of(to), bits_of(make_tensor(values_of(from), to.dtype)));
      }
      const TensorView cleared = bench.tensor(dtype);
      backend.copy(std::array{Copy{cleared, {}}});
      EXPECT_EQ(bits_of(cleared), Bits(cleared.size));
    }
  });
}

TEST(Kernels, AddInFp32FromLeftToRight) {
  everywhere([](Backend& backend, Bench& bench) {
    for (const bool restart : {false, true}) {
      Sum sum{bench.tensor(DType::kFloat32), {bench.tensor(DType::kFloat32)}, restart};
      for (const DType dtype : kFloatingTypes) sum.terms.push_back(bench.tensor(dtype));
      Values expected = restart ? Values(sum.total.size) : values_of(sum.total);
      for (const Values& term : values_of(sum.terms)) {
        for (std::size_t i = 0; i < term.size(); ++i) {
          expected[i] = static_cast<float>(expected[i]) + static_cast<float>(term[i]);
        }
      }
      backend.add({&sum, 1});
      EXPECT_EQ(values_of(sum.total), expected);
    }
  });
}

TEST(Kernels, Scale) {
  everywhere([](Backend& backend, Bench& bench) {
    const TensorView view = bench.tensor(DType::kFloat32);
    Values expected = values_of(view);
    for (double& value : expected) value = static_cast<float>(value) * 0.3F;
    backend.scale({&view, 1}, 0.3F);
    EXPECT_EQ(values_of(view), expected);
  });
}

TEST(Kernels, SumSquaresToTheSameBitsOnEveryInstructionSet) {
  std::map<std::int64_t, double> first_by_size;
  everywhere([&](Backend& backend, Bench& bench) {
    const TensorView view = bench.tensor(DType::kFloat32);
    const double expected = std::pow(norm(values_of(view)), 2);
    const double actual = backend.sum_squares({&view, 1}).value();
    EXPECT_NEAR(actual, expected, 1e-6 * expected);
    EXPECT_EQ(actual, first_by_size.try_emplace(view.size, actual).first->second);
  });
}

TEST(Kernels, SumSquaresOf16BitValuesAsOfTheirFp32Copies) {
  everywhere([](Backend& backend, Bench& bench) {
    for (const DType dtype : {DType::kBFloat16, DType::kFloat16}) {
      const TensorView narrow = bench.tensor(dtype);
      const TensorView wide = make_tensor(values_of(narrow), DType::kFloat32);
      EXPECT_EQ(backend.sum_squares({&narrow, 1}).value(), backend.sum_squares({&wide, 1}).value());
    }
  });
}

TEST(Kernels, SumSquaresNoticesNonFiniteElements) {
  everywhere([](Backend& backend, Bench& bench) {
    const TensorView view = bench.tensor(DType::kFloat32);
    if (view.size == 0) return;
    set_element(view, view.size - 1, -HUGE_VAL);
    EXPECT_EQ(backend.sum_squares({&view, 1}).value(), HUGE_VAL);
    set_element(view, 0, std::nan(""));
    EXPECT_TRUE(std::isnan(backend.sum_squares({&view, 1}).value()));
  });
}

TEST(Kernels, SumSquaresDependsOnNeitherCutsNorThreads) {
  Random random{1};
  const TensorView whole = make_tensor(random_values(random, 300'007), DType::kFloat32);
  const double expected = make_cpu_backend(1)->sum_squares({&whole, 1}).value();
  for (const int threads : {1, 2, 3, 8}) {
    const std::int64_t cut = kBlock * random.between<std::int64_t>(1, whole.size / kBlock);
    const std::array pieces = {whole.slice(cut, whole.size - cut), whole.slice(0, cut)};
    EXPECT_EQ(make_cpu_backend(threads)->sum_squares(pieces).value(), expected);
  }
}

TEST(Kernels, ClampAndKeepNan) {
  everywhere([](Backend& backend, Bench& bench) {
    const TensorView view = bench.tensor(DType::kFloat32);
    if (view.size == 0) return;
    Values expected = values_of(view);
    for (double& value : expected) value = std::clamp(value, -0.25, 0.5);
    backend.clamp(std::array{Clamp{view, {-0.25, 0.5}}});
    EXPECT_EQ(values_of(view), expected);

    set_element(view, view.size - 1, std::nan(""));
    backend.clamp(std::array{Clamp{view, {-0.25, 0.5}}});
    EXPECT_TRUE(std::isnan(values_of(view).back()));
  });
}

TEST(Kernels, SumTheTermsOfAnyOrder) {
  everywhere([](Backend& backend, Bench& bench) {
    const TensorView view = bench.tensor(DType::kBFloat16);
    for (const float order : {-1.0F, 0.0F, 0.3F, 1.0F, 2.0F, 5.5F}) {
      const double expected = sum_over(values_of(view), [&](double value) {
        const double magnitude = std::abs(3 * std::clamp(value, -0.25, 0.5));
        return order == 0 ? std::min(std::ceil(magnitude), 1.0) : std::pow(magnitude, order);
      });
      const std::array parts = {NormPart{view, {{-0.25, 0.5}, 3, order}}};
      EXPECT_NEAR(backend.sum_terms(parts)[0].value(), expected, 3e-6 * expected) << order;
    }
  });
}

TEST(Kernels, FindTheLargestAndSmallestMagnitudeOrNan) {
  everywhere([](Backend& backend, Bench& bench) {
    const TensorView view = bench.tensor(DType::kFloat32);
    if (view.size == 0) return;
    const auto extreme = [&](float order) {
      const NormTerm term{.bounds = {}, .factor = -2, .order = order};
      return term.magnitude_of(backend.largest_keys(std::array{NormPart{view, term}})[0]);
    };
    const Values magnitudes = mapped(values_of(view), [](double x) { return 2 * std::abs(x); });
    EXPECT_EQ(extreme(HUGE_VALF), std::ranges::max(magnitudes));
    EXPECT_EQ(extreme(-HUGE_VALF), std::ranges::min(magnitudes));
    set_element(view, view.size / 2, -std::nan(""));
    EXPECT_TRUE(std::isnan(extreme(HUGE_VALF)) && std::isnan(extreme(-HUGE_VALF)));
  });
}

TEST(Kernels, RefreshOnlyTheMastersWhoseWeightChanged) {
  everywhere([](Backend& backend, Bench& bench) {
    for (const DType dtype : kHalfTypes) {
      const TensorView master = bench.tensor(DType::kFloat32);
      Values expected = values_of(master);
      const TensorView weight = make_tensor(expected, dtype);
      for (std::int64_t i = weight.size - 1; i >= 0; i -= 3) {
        expected[i] = 2;
        set_element(weight, i, 2);
      }
      backend.refresh_masters(std::array{Copy{master, weight}});
      EXPECT_EQ(values_of(master), expected);
    }
  });
}

}  // namespace
}  // namespace shardwise::test
