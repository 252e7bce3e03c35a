// Checkpoints honour all of OptimizerState, also the parts that no uncompressed rule uses.
#include <gmock/gmock.h>

#include <bit>
#include <cmath>
#include <limits>
#include <set>

#include "checkpoint/checkpoint.h"
#include "engine/core.h"
#include "support/numbers.h"
#include "support/scratch_folder.h"
#include "support/thread_ranks.h"

namespace shardwise::test {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;

constexpr std::int64_t kSize = 1500;

/// One tensor with three arrays, each laid out in its own way:
/// "error" is per shard group, "server" is cut over all ranks, and "late" is whole on each rank.
/// The tensor fills one bucket.
class FakeUpdater final : public Updater, public OptimizerState {
 public:
  explicit FakeUpdater(const EngineContext& context)
      : mesh_(context.plan.mesh), table_(context.table) {}

  std::map<std::string_view, std::vector<float>> values = {
      {"error", std::vector<float>(kSize)},
      {"server", std::vector<float>(kSize)},
      {"late", std::vector<float>(kSize)},
  };
  std::set<std::string_view> in_use = {"error", "server"};
  std::function<void()> on_load = [] {};

  [[nodiscard]] Values mine(std::string_view array) const {
    const Segment s = held(array)[0];
    return {values.at(array).begin() + s.begin, values.at(array).begin() + s.end};
  }

  [[nodiscard]] std::vector<std::string_view> array_names() const override {
    return {"error", "server", "late"};
  }
  [[nodiscard]] std::vector<std::string_view> arrays_of(std::size_t) const override {
    return {in_use.begin(), in_use.end()};
  }
  void require(std::size_t, std::string_view array) override {
    in_use.insert(values.find(array)->first);
  }
  [[nodiscard]] std::vector<Segment> held(std::string_view array) const override {
    if (array == "late") return {{.end = kSize}};
    return table_.buckets()[0].segments_in(array == "error" ? table_.shard(0) : table_.subshard(0));
  }
  [[nodiscard]] Cut cut_of(std::string_view array) const override {
    if (array == "late") return Cut::kFullTensors;
    return array == "error" ? Cut::kShards : Cut::kSubshards;
  }
  [[nodiscard]] bool is_per_replica(std::string_view array) const override {
    return array == "error";
  }
  [[nodiscard]] bool is_first_copy(std::size_t /*tensor*/, std::string_view array) const override {
    return array != "late" || mesh_.dp_rank() == mesh_.dp_size() - 1;
  }
  [[nodiscard]] bool is_replicated() const override { return false; }
  /// An element at a time and backwards, which a visit is free to do.
  [[nodiscard]] std::vector<StatePiece> pieces() const override {
    std::vector<StatePiece> all;
    for (const std::string_view array : in_use) {
      const Segment s = held(array)[0];
      for (std::int64_t at = s.end; at-- > s.begin;) {
        all.push_back({0, array, at, {nullptr, 1, DType::kFloat32}});
      }
    }
    return all;
  }
  void visit(Access /*access*/, const StateVisitor& visitor) override {
    for (StatePiece piece : pieces()) {
      piece.values = TensorView::of(values[piece.array]).slice(piece.begin, 1);
      visitor({&piece, 1});
    }
  }
  void gather(std::size_t, std::string_view, const TensorView&) override { FAIL(); }
  void after_load() override { on_load(); }
  [[nodiscard]] std::int64_t bytes() const override { return 0; }

  [[nodiscard]] std::vector<std::string> check(std::span<const Hyperparameters>) const override {
    return {};
  }
  void prepare(std::span<const Hyperparameters>) override {}
  void update(const ReducedGradient&, StepReport&) override {}
  void gather_masters(const std::vector<TensorView>&) override {}
  OptimizerState& state() override { return *this; }
  [[nodiscard]] std::string name() const override { return "fake"; }
  [[nodiscard]] std::string describe() const override { return "fake"; }

 private:
  DeviceMesh mesh_;
  const TensorTable& table_;
};

struct Job {
  Job(const Ranks& ranks, int group_size)
      : engine({[](EngineContext& context, std::size_t) {
                 return std::make_unique<FakeUpdater>(context);
               }},
               std::array{Parameter{"w", {3, 500}, TensorView::of(weight)}}, {{}},
               {.shard_group_size = group_size, .threads = 1}, ranks) {}

  void save(const ScratchFolder& folder) { checkpoint::save(engine, folder.path(), {}, {}); }
  void load(const ScratchFolder& folder) {
    const auto nothing = [](checkpoint::Reader&) { return ""; };
    checkpoint::load(engine, folder.path(), {}, {nothing, nothing});
  }

  /// Element i of each array is `offset + i`.
  void count_from(std::string_view array, float offset) {
    for (float& value : fake.values[array]) value = offset++;
  }

  void expect_counts_from(std::string_view array, double offset) const {
    const Segment s = fake.held(array)[0];
    Values expected;
    for (std::int64_t i = s.begin; i < s.end; ++i) expected.push_back(offset + i);
    EXPECT_EQ(fake.mine(array), expected) << array << " on rank " << mesh.dp_rank();
  }

  std::vector<float> weight = std::vector<float>(kSize);
  EngineCore engine;
  FakeUpdater& fake = static_cast<FakeUpdater&>(engine.updater());
  const DeviceMesh& mesh = engine.context().plan.mesh;
};

/// On two groups of two ranks, whose errors and weights differ.
void save_two_groups(const ScratchFolder& folder) {
  for_each_rank(4, [&](const Ranks& ranks) {
    Job job(ranks, 2);
    job.count_from("error", 100.0F * job.mesh.replicate_rank());
    job.count_from("server", 1000);
    std::ranges::fill(job.weight, 7 + job.mesh.replicate_rank());
    job.save(folder);
  });
}

TEST(CheckpointState, AsManyGroupsGetTheirOwnValuesBack) {
  const ScratchFolder folder;
  save_two_groups(folder);
  for (const int group_size : {1, 2, 3}) {
    for_each_rank(2 * group_size, [&](const Ranks& ranks) {
      Job job(ranks, group_size);
      job.load(folder);
      job.expect_counts_from("error", 100 * job.mesh.replicate_rank());
      job.expect_counts_from("server", 1000);
      EXPECT_THAT(job.weight, Each(7));
    });
  }
}

TEST(CheckpointState, AnotherNumberOfGroupsGetsTheMean) {
  const ScratchFolder folder;
  save_two_groups(folder);
  for (const int group_size : {1, 3}) {
    for_each_rank(3, [&](const Ranks& ranks) {
      Job job(ranks, group_size);
      job.load(folder);
      job.expect_counts_from("error", 50);
      job.expect_counts_from("server", 1000);
    });
  }
}

TEST(CheckpointState, SavedArraysAreRequiredAndOthersAreZeroed) {
  const ScratchFolder folder;
  for_each_rank(2, [&](const Ranks& ranks) {
    Job saving(ranks, 2);
    saving.fake.in_use = {"late"};
    saving.count_from("late", 5);
    saving.save(folder);

    Job loading(ranks, 1);
    loading.count_from("server", 1);
    loading.load(folder);
    EXPECT_THAT(loading.fake.in_use, ElementsAre("error", "late", "server"));
    loading.expect_counts_from("late", 5);
    EXPECT_THAT(loading.fake.mine("server"), Each(0));
  });
}

TEST(CheckpointState, ClocksAndScalarsKeepEveryBitAndPrecedeAfterLoad) {
  using Limits = std::numeric_limits<double>;
  const std::vector<double> numbers = {
      0.1,           -0.0,
      1.0 / 3,       Limits::denorm_min(),
      Limits::max(), -Limits::infinity(),
      0x1p63,        std::bit_cast<double>(std::uint64_t{0xfff8000000000123})};
  const StepCounts counts = {3, 5, 1};
  const ScratchFolder folder;
  for_each_rank(2, [&](const Ranks& ranks) {
    Job saving(ranks, 2);
    saving.fake.scalars() = {{"numbers", numbers}, {"none", {}}};
    saving.fake.counts(0) = counts;
    saving.weight[0] = 9;
    saving.save(folder);

    Job loading(ranks, 1);
    loading.fake.scalars()["stale"] = {1};
    int calls = 0;
    loading.fake.on_load = [&] {
      ++calls;
      EXPECT_EQ(loading.weight[0], 9);
      EXPECT_EQ(loading.fake.counts(0), counts);
      ASSERT_EQ(loading.fake.scalars().size(), 2);
      const std::vector<double>& loaded = loading.fake.scalars().at("numbers");
      const auto bits = [](double value) { return std::bit_cast<std::uint64_t>(value); };
      EXPECT_TRUE(std::ranges::equal(loaded, numbers, {}, bits, bits));
    };
    loading.load(folder);
    EXPECT_EQ(calls, 1);
  });
}

}  // namespace
}  // namespace shardwise::test
