// Muon's passes and its owners' exchange. The iteration itself is PyTorch's, and is tested there.
#include <gmock/gmock.h>

#include <algorithm>
#include <atomic>
#include <cmath>

#include "muon/muon_updater.h"
#include "support/gpu_test.h"
#include "support/scratch_folder.h"
#include "support/thrown.h"
#include "support/training.h"

namespace shardwise::test {
namespace {

constexpr int kSteps = 3;
constexpr int kMicroBatches = 5;
constexpr double kRate = 0.1;
constexpr int kMatrices = 7;

ToyTensors tensors(const std::vector<DType>& dtypes) {
  ToyTensors all = {
      {.name = "tall", .size = 703, .shape = {37, 19}},
      {.name = "bias", .size = 130, .group = 1},
      {.name = "stack", .size = 378, .shape = {3, 9, 14}},
      {.name = "empty", .size = 0, .shape = {0, 4}},
      {.name = "tiny", .size = 4, .shape = {2, 2}},
      {.name = "frozen", .size = 6, .trainable = false, .shape = {2, 3}},
      {.name = "kernel", .size = 144, .shape = {12, 3, 2, 2}},
      {.name = "wide", .size = 1500, .shape = {5, 300}},
  };
  for (std::size_t i = 0; i < all.size(); ++i) all[i].dtype = dtypes[i % dtypes.size()];
  return all;
}

/// This stands in for the iteration. It needs the whole matrix, and shows any misplaced element.
void reverse(const TensorView& values, const muon::Matrix& matrix) {
  const TensorView host = on_host(values);
  const std::int64_t item = item_size(values.dtype);
  std::vector<std::byte> bytes;
  const std::int64_t each = matrix.rows * matrix.columns;
  for (std::int64_t i = 0; i < values.size; ++i) {
    const std::int64_t from = i / each * each + each - 1 - i % each;
    const auto* element = static_cast<const std::byte*>(host.data) + from * item;
    bytes.insert(bytes.end(), element, element + item);
  }
  overwrite(values, bytes);
}

std::vector<TensorView> train_muon(const ToyTensors& toy, const Placement& placement,
                                   bool in_fp32 = false) {
  std::atomic<int> calls = 0;
  const UpdaterFactory updater = muon::updater([&](const auto& values, const auto& matrix) {
    calls += static_cast<int>(matrix.count);
    reverse(values, matrix);
  });
  const auto all = run_on_ranks(placement.ranks, [&](const Ranks& ranks) {
    AnyStageEngine engine(updater, ToyModel(toy),
                          {{{"lr", kRate}, {"ns_fp32", in_fp32}}, {{"use_muon", 0}}},
                          placement.options, ranks);
    for (int step = 0; step < kSteps; ++step) {
      int mine = 0;
      for (int turn = ranks->rank(); turn < kMicroBatches; turn += ranks->size(), ++mine) {
        engine.backward(step * kMicroBatches + turn);
      }
      engine.step(mine);
    }
    return engine.full_parameters();
  });
  EXPECT_EQ(calls, kSteps * kMatrices);
  for (const auto& masters : all) EXPECT_EQ(bits_of(masters), bits_of(all.front()));
  return all.front();
}

Values by_formula(const ToyModel& model, std::size_t tensor, std::int64_t rows,
                  std::int64_t columns) {
  Values weights = values_of(model.weights()[tensor]);
  Values momentum(weights.size());
  for (int step = 0; step < kSteps; ++step) {
    Values direction(weights.size());
    for (int turn = 0; turn < kMicroBatches; ++turn) {
      const Values gradient = values_of(model.gradient(tensor, step * kMicroBatches + turn));
      for (std::size_t i = 0; i < weights.size(); ++i) direction[i] += gradient[i] / kMicroBatches;
    }
    for (std::size_t i = 0; i < weights.size(); ++i) {
      momentum[i] += 0.05 * (direction[i] - momentum[i]);
      direction[i] += 0.95 * (momentum[i] - direction[i]);
    }
    for (auto at = direction.begin(); at != direction.end(); at += rows * columns) {
      std::reverse(at, at + rows * columns);
    }
    const double rate = kRate * std::sqrt(std::max(1.0, 1.0 * rows / columns));
    for (std::size_t i = 0; i < weights.size(); ++i) {
      weights[i] = (1 - kRate * 0.1) * weights[i] - rate * direction[i];
    }
  }
  return weights;
}

const Placement kAlone{1, {.threads = 1}};

TEST(Muon, FollowsItsFormula) {
  const ToyTensors toy = tensors(precisions().back().dtypes);
  const ToyModel model(toy);
  const std::vector<TensorView> masters = train_muon(toy, kAlone, /*in_fp32=*/true);
  for (const auto& [tensor, rows, columns] : {std::array{0, 37, 19}, {2, 9, 14}, {6, 12, 12}}) {
    const std::array actual = {values_of(masters[tensor])};
    const std::array expected = {by_formula(model, tensor, rows, columns)};
    const std::array start = {values_of(model.weights()[tensor])};
    EXPECT_LT(relative_error(actual, expected, start), 1e-5) << toy[tensor].name;
  }
}

TEST(Muon, GivesTheSameBitsOnEveryMesh) {
  const ToyTensors toy = tensors(precisions().back().dtypes);
  const Bits expected = bits_of(train_muon(toy, kAlone));
  for (const Placement& placement : default_placements()) {
    EXPECT_EQ(bits_of(train_muon(toy, placement)), expected) << placement.text();
  }
  // Replicas add their sums in another order, which may flip a rounding to bf16.
  const std::vector<Values> start = values_of(ToyModel(toy).weights());
  const std::vector<Values> exact = values_of(train_muon(toy, kAlone, /*in_fp32=*/true));
  for (const Placement& placement : hybrid_placements()) {
    const std::vector<Values> actual = values_of(train_muon(toy, placement, /*in_fp32=*/true));
    EXPECT_LT(relative_error(actual, exact, start), 1e-5) << placement.text();
  }
}

class MuonOnGpu : public GpuTest {};

TEST_P(MuonOnGpu, GivesTheCpusBitsWithAnyOffloadAndCompactState) {
  const ToyTensors toy = tensors({DType::kBFloat16});
  const ScratchFolder scratch;
  for (const auto& [master_bits, state_bits] : {std::pair{32, 32}, {24, 8}}) {
    const Options plain{.threads = 1, .state_bits = state_bits, .master_bits = master_bits};
    const Bits expected = on_cpu([&] { return bits_of(train_muon(toy, {1, plain})); });
    for (const Offload offload : {Offload::kNone, Offload::kCpu, Offload::kDisk}) {
      for (const auto& [ranks, stage] : {std::pair{1, 2}, {2, 0}, {3, 2}, {2, 3}}) {
        Placement placement{ranks, plain};
        placement.options.stage = stage;
        placement.options.bucket_size = 1000;
        placement.options.overlap_step = stage == 2;
        placement.options.offload = offload;
        if (offload == Offload::kDisk) placement.options.offload_dir = scratch.path();
        EXPECT_EQ(on_gpu([&] { return bits_of(train_muon(toy, placement)); }), expected)
            << placement.text() << ", " << state_bits << " bits";
      }
    }
  }
}

SHARDWISE_ON_EVERY_GPU(MuonOnGpu);

TEST(Muon, BalancesLlama7BOn64Ranks) {
  const Settings group(Muon::kSettings, {});
  std::vector<muon::Matrix> matrices;
  for (int block = 0; block < 32; ++block) {
    for (const Shape& shape : {Shape{4, 4096, 4096}, {2, 11008, 4096}, {4096, 11008}}) {
      std::ranges::copy(muon::matrices_of(0, shape, group).matrices, std::back_inserter(matrices));
    }
  }
  const auto flops = [](double n, double l) { return 20 * n * n * l + 10 * n * n * n; };
  const double least = 32 * (4 * flops(4096, 4096) + 3 * flops(4096, 11008)) / 64;
  std::vector<double> work(64);
  for (const muon::Batch& batch : muon::deal(matrices, 64, 1 << 22)) {
    for (const auto& [m, owner] : batch) work[owner] += flops(4096, std::max(m.rows, m.columns));
  }
  EXPECT_DOUBLE_EQ(sum_over(work, std::identity()), 64 * least);
  EXPECT_LT(std::ranges::max(work), 1.02 * least);
}

TEST(Muon, IsRefusedWithoutAFrontend) {
  const ToyModel model(tensors({DType::kFloat32}));
  EXPECT_THAT(thrown<InvalidInput>([&] {
                Engine("muon", model.parameters(), {{}, {}});
              }),
              testing::HasSubstr("needs PyTorch's matrix products"));
}

}  // namespace
}  // namespace shardwise::test
