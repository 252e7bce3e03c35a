// Stage 3, pipelines and a custom optimizer give the CPU's bits on any device, with any offload.
#include <gmock/gmock.h>

#include <thread>

#include "checkpoint/background.h"
#include "checkpoint/checkpoint.h"
#include "custom/custom_updater.h"
#include "engine/update/fused_updater.h"
#include "support/gpu_test.h"
#include "support/scratch_folder.h"
#include "support/thrown.h"
#include "support/training.h"

namespace shardwise::test {
namespace {

struct Arrangement {
  int ranks = 1;
  int stage = 3;
  std::optional<int> group_size = {};
  bool custom = false;
  /// Pipeline stages, which then share their first tensor.
  int parts = 1;
  /// With any offload, this says where the weight shards are.
  std::optional<Offload> weights = {};
  bool overlap = false;
};

/// Plays the model and its framework. Records every weight that a forward pass would see.
class Job final : private UnitMemory {
 public:
  Job(const Arrangement& how, Offload offload, const ScratchFolder& scratch, const Ranks& ranks)
      : how_(how),
        rank_(ranks->rank()),
        offload_(offload),
        model_(awkward_tensors(precisions().back().dtypes)),
        engine_(how.custom ? CustomUpdater::factory({"sign descent", false, ""})
                           : fused_updater("lamb"),
                model_.parameters(), {{{"lr", 0.1}}, {{"lr", 0.05}}},
                {.stage = how.stage,
                 .clip_norm = 1,
                 .shard_group_size = how.group_size,
                 .bucket_size = 384,
                 .threads = 1,
                 .offload = offload,
                 .offload_dir = uses_disk() ? scratch.path() : "",
                 .overlap_step = how.overlap,
                 .offload_weights = weights()},
                ranks, partition()) {
    if (how.stage < 3) return;
    engine_.unsharder().connect(this);
    engine_.allocate_state();
  }

  /// What this step's passes saw, and the masters after it.
  Bits step(int number) {
    Bits seen;
    for (int turn = 0; turn < 2; ++turn) pass(100 * number + 10 * rank_ + turn, seen);
    if (how_.custom) {
      step_by_hand();
    } else {
      engine_.step(2);
    }
    for (const std::uint32_t word : bits_of(engine_.full_parameters())) seen.push_back(word);
    return seen;
  }

  void save(const ScratchFolder& folder) { checkpoint::save(engine_, folder.path(), {}, {}); }

  std::shared_ptr<checkpoint::BackgroundSave> start_save(const ScratchFolder& folder,
                                                         const Ranks& ranks) {
    checkpoint::BackgroundGroups groups(
        [&] { return rank_; }, [&](const std::vector<int>& all) { return ranks->split(all); });
    return checkpoint::start_save(engine_, folder.path(), {}, {}, groups);
  }

  void load(const ScratchFolder& folder) {
    const auto fine = [](checkpoint::Reader& /*reader*/) { return ""; };
    checkpoint::load(engine_, folder.path(), {}, {fine, fine});
  }

 private:
  [[nodiscard]] std::optional<Offload> weights() const {
    return offload_ == Offload::kNone ? std::nullopt : how_.weights;
  }
  [[nodiscard]] bool uses_disk() const {
    return offload_ == Offload::kDisk || weights() == Offload::kDisk;
  }

  [[nodiscard]] Partition partition() const {
    Partition parts{.units = {}, .pp_size = how_.parts, .tied = {}};
    if (how_.stage == 3) parts.units = units_;
    if (how_.parts > 1) parts.tied = {{{0, 1}, 0}};
    return parts;
  }

  std::vector<TensorView> memory(std::size_t unit) override {
    std::vector<TensorView>& full = full_[unit];
    for (std::size_t i = full.size(); i < units_[unit].tensors.size(); ++i) {
      const TensorView& like = model_.parameters()[units_[unit].tensors[i]].weight;
      full.push_back(make_tensor(Values(like.size, std::nan("")), like.dtype));
    }
    return full;
  }
  bool release(std::size_t unit) override {
    full_.erase(unit);
    return true;
  }

  void pass(int micro_batch, Bits& seen) {
    const auto look_at = [&](const std::vector<TensorView>& weights) {
      for (const std::uint32_t word : bits_of(weights)) seen.push_back(word);
    };
    const auto deliver = [&](const Unit& unit) {
      for (const std::size_t tensor : unit.tensors) {
        engine_.grads().add(tensor, {model_.gradient(tensor, micro_batch, engine_.loss_scale())});
      }
    };
    if (how_.stage < 3) {
      look_at(model_.weights());
      for (const Unit& unit : units_) deliver(unit);
      return engine_.grads().finish_backward();
    }
    Unsharder& unsharder = engine_.unsharder();
    unsharder.begin_forward();
    for (const std::size_t unit : {0, 1, 2}) {
      unsharder.enter(unit, false);
      look_at(full_.at(unit));
      if (unit > 0) unsharder.leave(unit, true);
    }
    unsharder.leave(0, true);
    unsharder.end_forward(true);
    unsharder.begin_backward(/*reached=*/0);
    for (const std::size_t unit : {0, 2, 1}) {
      unsharder.enter_backward(unit, {0});
      if (unit > 0) deliver(units_[unit]);
    }
    deliver(units_[0]);
    unsharder.end_backward();
    engine_.grads().finish_backward();
  }

  void step_by_hand() {
    ASSERT_TRUE(engine_.begin_step(Call::kStep, 2).finite);
    engine_.apply_step();
    engine_.wait_for_weights();
    CustomUpdater& custom = CustomUpdater::of(engine_, 0);
    custom.follow_shards();
    const CustomUpdater::Handover given = custom.hand_over();
    for (std::size_t tensor = 0; tensor < given.gradients.size(); ++tensor) {
      const TensorView& gradient = given.gradients[tensor];
      if (gradient.size == 0) continue;
      const TensorView& master = given.masters[tensor];
      const TensorView& weight = master.size > 0 ? master : model_.parameters()[tensor].weight;
      if (offload_ != Offload::kNone) {
        EXPECT_TRUE(weight.device == Device::kCpu && gradient.device == Device::kCpu);
      }
      std::vector<float> values;
      const Values slopes = values_of(gradient);
      for (const double value : values_of(weight)) values.push_back(value - slopes[values.size()]);
      overwrite(weight, std::as_bytes(std::span(values)));
    }
    custom.finish_update(engine_, "", {});
    engine_.finish_step();
    engine_.wait_for_weights();
  }

  const std::vector<Unit> units_ = {
      {"the root", {}, {0}}, {"first", 0, {1, 2, 3, 4}}, {"second", 0, {5, 6, 7, 8}}};
  Arrangement how_;
  int rank_;
  Offload offload_;
  ToyModel model_;
  std::map<std::size_t, std::vector<TensorView>> full_;
  EngineCore engine_;
};

class OffloadingStages : public GpuTest {
 protected:
  /// The third step, after a load of what an engine that is gone had saved after the second.
  static std::vector<Bits> third_step(const Arrangement& how, Offload first, Offload then) {
    const ScratchFolder scratch;
    const ScratchFolder checkpoint;
    return run_on_ranks(how.ranks, [&](const Ranks& ranks) {
      auto job = std::make_unique<Job>(how, first, scratch, ranks);
      job->step(0);
      job->step(1);
      if (first != then) {
        job->save(checkpoint);
        job = std::make_unique<Job>(how, then, scratch, ranks);
        job->load(checkpoint);
      }
      return job->step(2);
    });
  }

  static void expect_cpus_bits(const Arrangement& how) {
    const std::vector offloads = {Offload::kNone, Offload::kCpu, Offload::kDisk};
    const auto expected = on_cpu([&] { return third_step(how, Offload::kNone, Offload::kNone); });
    for (const Offload first : offloads) {
      // Here both pipeline stages use the same names, which a checkpoint refuses.
      for (const Offload then : how.parts > 1 ? std::vector{first} : offloads) {
        EXPECT_TRUE(on_gpu([&] { return third_step(how, first, then); }) == expected)
            << "stage " << how.stage << " on " << how.ranks << " ranks, from offload "
            << static_cast<int>(first) << " to " << static_cast<int>(then);
      }
    }
  }
};

TEST_P(OffloadingStages, StageThreeKeepsItsBits) {
  for (const Arrangement& how : {Arrangement{1}, Arrangement{3}, Arrangement{4, 3, 2}})
    expect_cpus_bits(how);
}

TEST_P(OffloadingStages, ACustomOptimizerKeepsItsBitsAndRunsOnTheHost) {
  for (const int stage : {1, 2, 3}) {
    for (const int ranks : {1, 3})
      expect_cpus_bits({.ranks = ranks, .stage = stage, .custom = true});
  }
  expect_cpus_bits({.ranks = 4, .group_size = 2, .custom = true});
  expect_cpus_bits({.ranks = 2, .stage = 2, .custom = true, .overlap = true});
}

TEST_P(OffloadingStages, WeightsThatAreApartFromTheStateKeepTheirBits) {
  const auto expect_same = [](const Arrangement& how, Offload offload) {
    const auto expected = on_cpu([&] { return third_step(how, Offload::kNone, Offload::kNone); });
    EXPECT_TRUE(on_gpu([&] { return third_step(how, Offload::kNone, offload); }) == expected);
  };
  expect_same({.ranks = 2, .weights = Offload::kCpu}, Offload::kDisk);
  expect_same({.ranks = 2, .weights = Offload::kDisk}, Offload::kCpu);
  expect_same({.ranks = 4, .group_size = 2, .custom = true, .weights = Offload::kDisk},
              Offload::kCpu);
}

TEST_P(OffloadingStages, WeightsLeaveAGpuAloneOnlyIfTheyAreNotTrained) {
  if (GetParam() == TestDevice::kCpu) GTEST_SKIP() << "there is no GPU to leave";
  const UsingDevice device(GetParam());
  const ToyModel model({{"w", 10}});
  std::vector<Parameter> parameters = model.parameters();
  const Options options{.stage = 3, .threads = 1, .offload_weights = Offload::kCpu};
  EXPECT_THAT(thrown<InvalidInput>([&] { shardwise::Placement::resolve(options, parameters, {}); }),
              testing::HasSubstr("offload_weights needs offload too"));
  parameters[0].group = Parameter::kNoGroup;
  EXPECT_TRUE(shardwise::Placement::resolve(options, parameters, {}).make_backend()->offloads());
}

TEST_P(OffloadingStages, PipelinesWithATiedWeightKeepTheirBits) {
  for (const bool custom : {false, true}) {
    for (const int ranks : {2, 4}) {
      expect_cpus_bits({.ranks = ranks, .stage = 1, .custom = custom, .parts = 2});
    }
  }
}

std::map<std::string, std::string> files_in(const ScratchFolder& folder) {
  std::map<std::string, std::string> files;
  for (const auto& entry : std::filesystem::directory_iterator(folder.path())) {
    files[entry.path().filename()] = read_file(entry);
  }
  return files;
}

TEST_P(OffloadingStages, ASaveInTheBackgroundWritesTheSameBytesAndNeedsNoEngine) {
  for (const Offload offload : {Offload::kNone, Offload::kCpu, Offload::kDisk}) {
    const ScratchFolder scratch;
    const ScratchFolder waited;
    const ScratchFolder background;
    const auto save_both_ways = [&](const Ranks& ranks) {
      auto job = std::make_unique<Job>(Arrangement{3}, offload, scratch, ranks);
      job->step(0);
      job->save(waited);
      const auto save = job->start_save(background, ranks);
      job->step(1);
      const std::jthread writer([&] { save->run(); });
      Bits last = job->step(2);
      job.reset();
      save->wait();
      return last;
    };
    on_gpu([&] { return run_on_ranks(3, save_both_ways); });
    EXPECT_EQ(files_in(waited).size(), 4);
    EXPECT_TRUE(files_in(background) == files_in(waited)) << static_cast<int>(offload);
  }
}

INSTANTIATE_TEST_SUITE_P(Cpu, OffloadingStages, testing::Values(TestDevice::kCpu));
SHARDWISE_ON_EVERY_GPU(OffloadingStages);

}  // namespace
}  // namespace shardwise::test
