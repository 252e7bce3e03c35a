#include "layout/owners.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>

#include "support/random.h"

namespace shardwise::test {
namespace {

using testing::ElementsAre;

std::vector<Shape> random_shapes(Random& random) {
  std::vector<Shape> shapes(random.pick<std::size_t>({1, 2, 7, 30, 100}));
  for (Shape& shape : shapes) {
    shape.resize(random.pick<std::size_t>({0, 1, 2, 2, 3}));
    for (std::int64_t& side : shape) side = random.pick<std::int64_t>({0, 1, 3, 16, 17, 64});
  }
  return shapes;
}

TEST(Owners, SmallTensorsEvenOutALargeOne) {
  std::vector<std::int64_t> loads(2);
  const std::vector<Shape> shapes = {{2, 1}, {3, 3}, {2, 2}, {1, 3}};
  EXPECT_THAT(assign_owners(shapes, loads), ElementsAre(1, 0, 1, 1));
  EXPECT_THAT(loads, ElementsAre(9, 9));
}

TEST(Owners, VectorsEvenOutFactoredState) {
  std::vector<std::int64_t> loads(2);
  const std::vector<Shape> shapes = {{30, 30}, {400, 2}, {50}, {40}};
  EXPECT_THAT(assign_owners(shapes, loads), ElementsAre(0, 1, 0, 0));
}

TEST(Owners, LaterTensorsGoToThoseWhoHaveLeast) {
  std::vector<std::int64_t> loads = {50, 0, 20};
  const std::vector<Shape> shapes = {{10}, {30}};
  EXPECT_THAT(assign_owners(shapes, loads), ElementsAre(2, 1));
  EXPECT_THAT(loads, ElementsAre(50, 30, 30));
}

TEST(Owners, LoadsDifferByAtMostTheLargestTensor) {
  Random random{1};
  for (int round = 0; round < 500; ++round) {
    const std::vector<Shape> shapes = random_shapes(random);
    std::vector<std::int64_t> loads(random.pick<std::size_t>({1, 2, 3, 8}));
    const std::vector<int> owners = assign_owners(shapes, loads);

    std::vector<std::int64_t> counted(loads.size());
    std::int64_t largest = 0;
    for (std::size_t tensor = 0; tensor < shapes.size(); ++tensor) {
      counted.at(owners[tensor]) += size_of(shapes[tensor]);
      largest = std::max(largest, size_of(shapes[tensor]));
    }
    ASSERT_EQ(loads, counted);
    ASSERT_LE(std::ranges::max(loads) - std::ranges::min(loads), largest);
  }
}

TEST(Owners, EachShapeIsDealtOutEvenly) {
  Random random{2};
  for (int round = 0; round < 500; ++round) {
    const std::vector<Shape> shapes = random_shapes(random);
    std::vector<std::int64_t> loads(random.pick<std::size_t>({2, 3, 8}));
    const std::vector<int> owners = assign_owners(shapes, loads);

    std::map<Shape, std::vector<int>> dealt;
    for (std::size_t tensor = 0; tensor < shapes.size(); ++tensor) {
      ++dealt.try_emplace(shapes[tensor], loads.size()).first->second.at(owners[tensor]);
    }
    for (const auto& [shape, counts] : dealt) {
      ASSERT_LE(std::ranges::max(counts) - std::ranges::min(counts), 1);
    }
  }
}

TEST(Owners, ACheapGiantsOwnerTakesOverWork) {
  const std::vector<TensorCost> costs = {{1, 100}, {50, 4}, {50, 4}, {50, 4}, {50, 4}};
  const std::vector<int> owners = balance_owners(std::vector{0, 1, 1, 1, 1}, costs, 2);
  EXPECT_EQ(highest_cost(owners, costs, 2), (TensorCost{101, 108}));
}

TEST(Owners, BalancingSavesWorkWithinATenthMoreMemoryOrChangesNothing) {
  Random random{3};
  int changed = 0;
  for (int round = 0; round < 500; ++round) {
    const std::vector<Shape> shapes = random_shapes(random);
    const int count = random.pick<int>({2, 3, 8});
    std::vector<std::int64_t> loads(count);
    const std::vector<int> dealt = assign_owners(shapes, loads);
    std::vector<TensorCost> costs;
    costs.reserve(shapes.size());
    for (const Shape& shape : shapes) {
      costs.push_back({size_of(shape) * random.pick<std::int64_t>({1, 30}), size_of(shape)});
    }
    const std::vector<int> balanced = balance_owners(dealt, costs, count);
    if (balanced == dealt) continue;
    ++changed;
    const TensorCost before = highest_cost(dealt, costs, count);
    const TensorCost after = highest_cost(balanced, costs, count);
    ASSERT_LE(after.work, before.work - before.work / 20);
    ASSERT_LE(after.bytes * 10, before.bytes * 11);
  }
  EXPECT_GT(changed, 50);
}

}  // namespace
}  // namespace shardwise::test
