// Properties of random layouts. No tensor is allocated, so they can be as large as real ones.
#include "layout/layout.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <set>

#include "layout/device_mesh.h"
#include "support/random.h"

namespace shardwise::test {
namespace {

constexpr std::int64_t kPastInt32 = (std::int64_t{1} << 31) + 1;

struct Layout {
  std::vector<TensorExtent> tensors;
  int ranks = 1;
  std::int64_t bucket_size = 1;
  std::vector<Bucket> buckets;
};

Layout random_layout(std::uint64_t seed) {
  Random random{seed};
  Layout layout;
  layout.ranks = random.pick({1, 2, 3, random.between(4, 64), random.between(65, 1023), 1024});
  const auto largest = random.pick<std::int64_t>({3, 3 * kBlock, 1'000'000, 8 * kPastInt32});
  std::int64_t total = 0;
  for (auto tensor = random.between<std::size_t>(0, 30); tensor-- > 0;) {
    const auto any = random.between<std::int64_t>(0, largest);
    const auto size = random.pick<std::int64_t>({0, 1, kBlock, any, any, any / kBlock * kBlock});
    layout.tensors.push_back(
        {tensor, size, DTypes::of(random.pick({DType::kFloat32, DType::kBFloat16}))});
    total += size;
  }
  layout.bucket_size = 1 + total / random.between(1, 20);
  layout.buckets = plan_buckets(layout.tensors, layout.ranks, layout.bucket_size);
  return layout;
}

template <class Property>
void for_random_layouts(const Property& property) {
  for (std::uint64_t seed = 0; seed < 300 && !testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    property(random_layout(seed));
  }
}

void expect_every_element_owned_once(const Layout& layout) {
  std::map<std::size_t, std::int64_t> covered;
  for (const Bucket& bucket : layout.buckets) {
    for (int rank = 0; rank < layout.ranks; ++rank) {
      const Range share = bucket.share(rank, layout.ranks);
      std::int64_t free_from = 0;
      for (const Segment& segment : bucket.segments_in(share)) {
        ASSERT_EQ(segment.begin, covered[segment.tensor]) << "a gap or an overlap";
        ASSERT_EQ(segment.begin % kBlock, 0) << "a cut inside a block";
        ASSERT_GT(segment.size(), 0);
        ASSERT_GE(segment.offset, free_from);
        free_from = segment.offset + segment.size();
        covered[segment.tensor] = segment.end;
      }
      ASSERT_LE(free_from, share.size);
    }
  }
  for (const TensorExtent& tensor : layout.tensors) ASSERT_EQ(covered[tensor.tensor], tensor.size);
}

TEST(Layout, GivesEveryElementOneOwnerInIndexOrder) {
  for_random_layouts(expect_every_element_owned_once);
}

TEST(Layout, CountsPast32Bits) {
  Layout layout{{{0, 5}, {1, 2 * kPastInt32}, {2, kPastInt32}}, 1, 1, {}};
  for (const int ranks : {1, 3, 1024}) {
    for (const std::int64_t bucket_size : {std::int64_t{1} << 28, std::int64_t{1} << 60}) {
      layout.ranks = ranks;
      layout.buckets = plan_buckets(layout.tensors, ranks, bucket_size);
      expect_every_element_owned_once(layout);
    }
  }
}

TEST(Layout, PadsBucketsToEqualSharesAndNoFurther) {
  for_random_layouts([](const Layout& layout) {
    const std::int64_t unit = kBlock * layout.ranks;
    for (const Bucket& bucket : layout.buckets) {
      ASSERT_FALSE(bucket.segments.empty());
      ASSERT_EQ(bucket.size % unit, 0);
      ASSERT_LT(bucket.size, layout.bucket_size + unit);
      std::int64_t end = 0;
      for (const Segment& segment : bucket.segments) {
        ASSERT_EQ(segment.offset, round_up(end, kBlock));
        end = segment.offset + segment.size();
      }
      ASSERT_EQ(bucket.size, round_up(end, unit));
    }
  });
}

TEST(Layout, KeepsDtypesApartAndOrdersBucketsByTheirLastGradient) {
  for_random_layouts([](const Layout& layout) {
    std::vector<std::ptrdiff_t> complete_at;
    for (const Bucket& bucket : layout.buckets) {
      std::ptrdiff_t& last = complete_at.emplace_back();
      for (const Segment& segment : bucket.segments) {
        const auto found = std::ranges::find(layout.tensors, segment.tensor, &TensorExtent::tensor);
        ASSERT_EQ(found->dtypes, bucket.dtypes);
        last = std::max(last, found - layout.tensors.begin());
      }
    }
    ASSERT_TRUE(std::ranges::is_sorted(complete_at));
  });
}

TEST(DeviceMesh, GivesEachRankASubshardOfItsOwnInsideItsShard) {
  for (const int ranks : {1, 2, 3, 6, 12, 1000, 1024}) {
    for (int group_size = 1; group_size <= ranks; ++group_size) {
      if (ranks % group_size != 0) continue;
      std::set<int> parts;
      for (int rank = 0; rank < ranks; ++rank) {
        const DeviceMesh mesh{1, ranks / group_size, group_size, rank};
        ASSERT_EQ(mesh.replicate_rank() * group_size + mesh.shard_rank(), rank);
        ASSERT_EQ(mesh.subshard_of(rank) / mesh.replicate_size, mesh.shard_rank());
        parts.insert(mesh.subshard_of(rank));
      }
      ASSERT_EQ(std::ssize(parts), ranks);
    }
  }
}

TEST(DeviceMesh, GroupsAreThoseOfARowMajorGrid) {
  using Members = std::vector<int>;
  const DeviceMesh mesh{.pp_size = 2, .replicate_size = 3, .shard_size = 2, .world_rank = 9};
  EXPECT_EQ(mesh.group(kDpShard), (Members{8, 9}));
  EXPECT_EQ(mesh.group(kDpReplicate), (Members{7, 9, 11}));
  EXPECT_EQ(mesh.group(kPp), (Members{3, 9}));
  EXPECT_EQ(mesh.group(kDp), (Members{6, 7, 8, 9, 10, 11}));
  EXPECT_EQ(mesh.group(kPp | kDpShard), (Members{2, 3, 8, 9}));
  EXPECT_EQ(mesh.group(kDp | kPp).size(), 12);
}

}  // namespace
}  // namespace shardwise::test
