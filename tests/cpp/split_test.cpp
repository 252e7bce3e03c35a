// Slices, and the engine on them. The Python tests compare split models with plain PyTorch.
#include "layout/split.h"

#include <gmock/gmock.h>

#include <numeric>

#include "api/built_in.h"
#include "checkpoint/checkpoint.h"
#include "muon/muon_updater.h"
#include "support/gpu_test.h"
#include "support/scratch_folder.h"
#include "support/thrown.h"
#include "support/training.h"

namespace shardwise::test {
namespace {

using Indices = std::vector<std::int64_t>;

Indices chunk(const Indices& all, std::size_t index, std::size_t count) {
  const std::size_t size = (all.size() + count - 1) / count;
  Indices part;
  for (std::size_t i = 0; i < all.size(); ++i) {
    if (i / size == index) part.push_back(all[i]);
  }
  return part;
}

/// Returns each element's index in the whole tensor, from lists of indices.
Indices elements_by_lists(const Split& split, int number) {
  std::vector<Indices> kept;
  for (const std::int64_t extent : split.shape) {
    Indices& all = kept.emplace_back(extent);
    std::iota(all.begin(), all.end(), 0);
  }
  int later = 1;
  for (const SplitAxis& axis : split.axes) later *= axis.size;
  for (const auto [dim, size, parts] : split.axes) {
    later /= size;
    Indices own;
    for (int part = 0; part < parts; ++part) {
      std::ranges::copy(chunk(chunk(kept[dim], part, parts), number / later % size, size),
                        std::back_inserter(own));
    }
    kept[dim] = own;
  }
  Indices flat = {0};
  for (std::size_t dim = 0; dim < kept.size(); ++dim) {
    for (const std::int64_t outer : std::exchange(flat, {})) {
      for (const std::int64_t index : kept[dim]) flat.push_back(outer * split.shape[dim] + index);
    }
  }
  return flat;
}

TEST(Layout, ASliceKnowsWhereItsElementsAre) {
  const std::vector<std::vector<SplitAxis>> cases = {
      {{0, 2}}, {{1, 4}}, {{2, 3}}, {{1, 2, 3}}, {{2, 2}, {0, 3}}, {{1, 2, 2}, {1, 3}}};
  for (const Shape& shape : {Shape{5, 7, 3}, {1, 12, 2}, {3, 0, 2}}) {
    for (const std::vector<SplitAxis>& axes : cases) {
      const Split split{shape, axes};
      int number = 0;
      std::int64_t start = 0;
      for (const Slice& slice : Slice::all_of(split)) {
        const Indices expected = elements_by_lists(split, number++);
        EXPECT_EQ(slice.start(), std::exchange(start, start + std::ssize(expected)));
        for (std::int64_t first = 0; first <= size_of(shape); ++first) {
          const Range own = slice.within({first, size_of(shape) - first});
          Indices found;
          for (const Slice::Run& run : slice.runs(own)) {
            for (std::int64_t i = 0; i < run.size; ++i) found.push_back(run.in_whole + i);
          }
          ASSERT_EQ(found, Indices(std::ranges::lower_bound(expected, first), expected.end()))
              << split.text();
        }
      }
    }
  }
}

constexpr int kBatches = 2;

const ToyTensors kWhole = {
    {.name = "rows", .size = 703, .shape = {37, 19}},
    {.name = "unsplit", .size = 260, .shape = {20, 13}},
    {.name = "columns", .size = 1505, .shape = {5, 301}},
    {.name = "fused", .size = 420, .shape = {14, 30}},
    {.name = "experts", .size = 630, .shape = {5, 9, 14}},
};

/// The experts are spread over all ranks, and the last of 4 has none.
Partition partition_of(int tp_size, int rank, int ranks) {
  Partition partition{.units = {}, .tied = {}, .tp_size = tp_size};
  const auto split = [&](std::size_t tensor, SplitAxis axis) {
    if (axis.size == 1) return;
    partition.splits[kWhole[tensor].name] = {{kWhole[tensor].shape, {axis}}, rank % axis.size};
  };
  split(0, {0, tp_size});
  split(2, {1, tp_size});
  split(3, {0, tp_size, 2});
  split(4, {0, ranks});
  return partition;
}

/// It needs the whole matrix, and shows any misplaced element.
void rotate(const TensorView& values, const muon::Matrix& matrix) {
  Values all = values_of(values);
  const std::int64_t each = matrix.rows * matrix.columns;
  for (auto first = all.begin(); first != all.end(); first += each) {
    std::rotate(first, first + each / 3, first + each);
  }
  for (std::int64_t i = 0; i < values.size; ++i) set_element(values, i, all[i]);
}

class SplitRun {
 public:
  SplitRun(bool is_muon, int tp_size, const Options& options, const Ranks& ranks)
      : partition_(partition_of(tp_size, ranks->rank(), ranks->size())), ranks_(ranks) {
    std::vector<Parameter> parameters = whole_.parameters();
    for (Parameter& p : parameters) {
      p.weight = own_part(p.name, values_of(p.weight));
      if (!partition_.splits.contains(p.name)) continue;
      const auto& [split, number] = partition_.splits.at(p.name);
      p.shape = Slice::all_of(split)[number].shape();
    }
    const Hyperparameters group = is_muon ? Hyperparameters{{"ns_fp32", 1}} : Hyperparameters{};
    engine_.emplace(is_muon ? muon::updater(rotate) : built_in_updater("lamb"), parameters,
                    std::vector{group}, options, ranks, partition_);
    engine_->groups()[0]["lr"] = 0.05;
  }

  void step(int number) {
    const int tp_size = partition_.tp_size;
    const int width = ranks_->size() / tp_size;
    for (int first = number * kBatches; first < (number + 1) * kBatches; first += width) {
      for (std::size_t t = kWhole.size(); t-- > 0;) {
        const bool is_expert = kWhole[t].shape.size() == 3;
        Values sum(kWhole[t].size);
        for (int column = 0; column < width; ++column) {
          if (!is_expert && column != ranks_->rank() / tp_size) continue;
          std::ranges::transform(sum, values_of(whole_.gradient(t, first + column)), sum.begin(),
                                 std::plus());
        }
        if (engine_->context().table.first_with_same_data(t) == ranks_->rank()) {
          engine_->grads().add(t, {own_part(kWhole[t].name, sum)});
        } else {
          engine_->grads().add_duplicate(t);
        }
      }
      engine_->grads().finish_backward();
    }
    engine_->step(kBatches / width);
  }

  std::vector<Values> weights() {
    std::vector<Values> all;
    for (const TensorView& slice : engine_->full_parameters()) {
      all.push_back(values_of(engine_->context().join_slices(all.size(), slice)));
    }
    return all;
  }

  void save(const std::filesystem::path& folder) { checkpoint::save(*engine_, folder, {}, {}); }
  void load(const std::filesystem::path& folder) {
    const auto nothing = [](checkpoint::Reader&) { return ""; };
    checkpoint::load(*engine_, folder, {}, {nothing, nothing});
  }

 private:
  [[nodiscard]] TensorView own_part(const std::string& name, Values values) const {
    if (const auto found = partition_.splits.find(name); found != partition_.splits.end()) {
      values = mapped(elements_by_lists(found->second.split, found->second.slice),
                      [&](std::int64_t index) { return values[index]; });
    }
    return make_tensor(values, DType::kFloat32);
  }

  ToyModel whole_{kWhole};
  Partition partition_;
  Ranks ranks_;
  std::optional<EngineCore> engine_;
};

class SplitTensors : public GpuTest {};

TEST_P(SplitTensors, TrainAndResumeAsWholeOnesDo) {
  const std::vector<Values> start = values_of(ToyModel(kWhole).weights());
  for (const bool is_muon : {false, true}) {
    SplitRun alone(is_muon, 1, {.clip_norm = 1, .threads = 1}, single_rank());
    for (int step = 0; step < 3; ++step) alone.step(step);
    const std::vector<Values> expected = alone.weights();

    for (const Offload offload : {Offload::kNone, Offload::kCpu}) {
      const ScratchFolder scratch;
      // Each run goes on from the checkpoint of the last, which was split in another way.
      const std::array<std::array<int, 3>, 3> runs = {{{4, 2, 0}, {3, 3, 1}, {4, 2, 2}}};
      for (const std::array<int, 3>& run : runs) {
        const int step = run[2];
        const Options options{
            .stage = step, .clip_norm = 1, .bucket_size = 512, .threads = 1, .offload = offload};
        const auto work = [&](const Ranks& ranks) {
          SplitRun split(is_muon, run[1], options, ranks);
          if (step > 0) split.load(scratch.path());
          split.step(step);
          split.save(scratch.path());
          return split.weights();
        };
        for (const auto& weights : on_gpu([&] { return run_on_ranks(run[0], work); })) {
          if (step < 2) continue;
          EXPECT_LT(relative_error(weights, expected, start), 1e-5) << is_muon;
        }
      }
    }
  }
}

SHARDWISE_ON_EVERY_GPU(SplitTensors);
INSTANTIATE_TEST_SUITE_P(Cpu, SplitTensors, testing::Values(TestDevice::kCpu));

TEST(Layout, SlicesMustLieEvenlyInTheShardGroups) {
  const DeviceMesh stage{.replicate_size = 2, .shard_size = 3};
  const std::vector slices = {0, 1, 0, 1, 0, 1};
  EXPECT_THAT(thrown<InvalidInput>([&] { Holders::of(slices, 2, stage); }),
              testing::HasSubstr("shard_group_size"));
  EXPECT_THAT(thrown<InvalidInput>([&] {
                Holders::of(std::vector{0, 0, 0, 0, 1, 1}, 2, stage);
              }),
              testing::HasSubstr("different numbers of ranks"));
}

}  // namespace
}  // namespace shardwise::test
