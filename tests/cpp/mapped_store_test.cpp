#include "store/mapped_store.h"

#include <gmock/gmock.h>

#include <algorithm>
#include <span>
#include <vector>

#include "shardwise/error.h"
#include "store/scratch_file.h"
#include "support/scratch_files.h"
#include "support/scratch_folder.h"

namespace shardwise::test {
namespace {

using testing::Each;
using testing::HasSubstr;

std::span<float> floats_of(const TensorView& view) {
  return {static_cast<float*>(view.data), static_cast<std::size_t>(view.size)};
}

bool is_all(const TensorView& view, float value) {
  return std::ranges::count(floats_of(view), value) == view.size;
}

TEST(MappedStore, KeepsValuesWithAFewArraysInMemory) {
  const ScratchFolder folder;
  if (ScratchFile(folder.path()).describe().find("tmpfs") != std::string::npos) {
    GTEST_SKIP() << "the temporary folder is in memory";
  }
  constexpr std::int64_t kSize = 1 << 18;
  // The kernel reads on past an array, by an amount that is a setting of the disk.
  constexpr std::int64_t kKernelReadAhead = 8 << 20;
  const auto store = MappedStore::make(folder.path(), /*least_limit=*/0);
  std::vector<TensorView> arrays(48);
  for (TensorView& array : arrays) array = store->allocate(DType::kFloat32, kSize);

  for (int pass = 0; pass < 3; ++pass) {
    for (const TensorView& array : arrays) {
      store->use(array);
      ASSERT_TRUE(is_all(array, static_cast<float>(pass)));
      std::ranges::fill(floats_of(array), static_cast<float>(pass + 1));
      ASSERT_LE(store->resident_bytes(),
                MappedStore::kResidentArrays * array.bytes() + kKernelReadAhead);
    }
    std::ranges::reverse(arrays);
  }
  store->evict_all();
  EXPECT_EQ(store->resident_bytes(), 0);
  // No value depends on use().
  for (const TensorView& array : arrays) EXPECT_TRUE(is_all(array, 3));
}

TEST(MappedStore, AFreedArraysPlaceIsReusedAndStartsAtZero) {
  const ScratchFolder folder;
  const auto store = MappedStore::make(folder.path());
  std::vector<float> values(5000, 7);
  TensorView array = store->copy_of(TensorView::of(values));
  EXPECT_THAT(floats_of(array), Each(7));
  store->evict_all();
  const void* place = array.data;
  array = {};
  EXPECT_FALSE(store->holds(place));
  array = store->allocate(DType::kFloat32, 4000);
  EXPECT_EQ(array.data, place);
  EXPECT_THAT(floats_of(array), Each(0));
}

TEST(MappedStore, AnArrayOutlivesTheLastOtherReferenceToItsStore) {
  const ScratchFolder folder;
  TensorView array = MappedStore::make(folder.path())->allocate(DType::kFloat32, 5000);
  std::ranges::fill(floats_of(array), 2.0F);
  EXPECT_EQ(scratch_files_in(folder.path()).size(), 1);
  array = {};
  EXPECT_EQ(scratch_files_in(folder.path()).size(), 0);
}

TEST(MappedStore, ALostFileIsAFailureAndNoSignal) {
  const ScratchFolder folder;
  const auto store = MappedStore::make(folder.path());
  const TensorView array = store->allocate(DType::kFloat32, 5000);
  cut_scratch_files(folder.path());
  store->use(array);
  EXPECT_THAT(store->failure(), HasSubstr("reading the optimizer's state"));
  std::ranges::fill(floats_of(array), 1.0F);
  EXPECT_THROW(MappedStore::use_in_any(array), Error);

  store->forget_failure();
  std::ranges::fill(floats_of(array), 4.0F);
  store->evict_all();
  EXPECT_EQ(store->failure(), "");
  EXPECT_THAT(floats_of(array), Each(4));
}

TEST(MappedStore, TooLittleSpaceIsRefusedAndLosesNothing) {
  const ScratchFolder folder;
  const auto store = MappedStore::make(folder.path());
  EXPECT_THROW(store->require_room(std::int64_t{1} << 60), InvalidInput);
  EXPECT_EQ(store->failure(), "");
}

}  // namespace
}  // namespace shardwise::test
