#include <gmock/gmock.h>

#include <map>

#include "shardwise/error.h"
#include "store/store.h"
#include "support/numbers.h"
#include "support/scratch_files.h"
#include "support/scratch_folder.h"
#include "support/thrown.h"

namespace shardwise::test {
namespace {

using testing::AllOf;
using testing::HasSubstr;

void fill(const TensorView& view, double value) {
  std::fill_n(static_cast<float*>(view.data), view.size, static_cast<float>(value));
}

TEST(DiskStore, KeepsWhatAMapKeepsUnderAnyOrderOfCalls) {
  const ScratchFolder folder;
  // Room for few arrays, and for none.
  for (const std::int64_t budget : {64 << 10, 1}) {
    const auto store = make_disk_store(folder.path(), budget);
    Random random{3};
    std::map<std::size_t, Values> expected;
    for (const std::int64_t size : {128, 1024, 1152, 128, 5120, 2048, 128, 4096}) {
      expected[store->create(DType::kFloat32, size)] = Values(size);
    }
    store->reserve(0);
    for (int turn = 0; turn < 400; ++turn) {
      const auto any = [&] { return random.pick<std::size_t>({0, 1, 2, 3, 4, 5, 6, 7}); };
      store->prefetch(any());
      const std::size_t array = any();
      const Access access = random.pick({Access::kRead, Access::kUpdate, Access::kOverwrite});
      const TensorView view = store->open(array, access);
      store->prefetch(any());
      if (access != Access::kOverwrite) {
        ASSERT_EQ(values_of(view), expected[array]);
      }
      if (access != Access::kRead) {
        fill(view, turn);
        expected[array] = Values(view.size, turn);
      }
      if (turn % 37 == 0) store->flush();
    }
    store->flush();
    EXPECT_EQ(store->failure(), "");
  }
}

TEST(DiskStore, DoesNotWriteBackWhatWasOpenedForReading) {
  const ScratchFolder folder;
  const auto store = make_disk_store(folder.path());
  const std::size_t array = store->create(DType::kFloat32, 128);
  fill(store->open(array, Access::kUpdate), 1);
  store->flush();
  fill(store->open(array, Access::kRead), 2);
  store->flush();
  EXPECT_EQ(values_of(store->open(array, Access::kRead)), Values(128, 1));
}

TEST(DiskStore, NewArraysTakeTheSpaceOfDestroyedOnesAndStartAtZero) {
  constexpr std::int64_t kPage = 1024;
  const ScratchFolder folder;
  const auto store = make_disk_store(folder.path());
  const auto filled = [&](std::int64_t pages, double value) {
    const std::size_t array = store->create(DType::kFloat32, pages * kPage);
    EXPECT_EQ(values_of(store->open(array, Access::kRead)), Values(pages * kPage));
    fill(store->open(array, Access::kUpdate), value);
    return array;
  };
  const std::array old = {filled(1, 1), filled(2, 2), filled(1, 3), filled(1, 4), filled(1, 5)};
  for (const int i : {0, 2, 1, 4}) store->destroy(old.at(i));
  const std::array fresh = {filled(3, 6), filled(2, 7), filled(1, 8)};
  store->reserve(0);
  store->flush();
  EXPECT_EQ(std::filesystem::file_size(scratch_files_in(folder.path()).at(0)), 7 * 4 * kPage);
  EXPECT_EQ(values_of(store->open(old[3], Access::kRead)), Values(kPage, 4));
  EXPECT_EQ(values_of(store->open(fresh[0], Access::kRead)), Values(3 * kPage, 6));
  EXPECT_EQ(values_of(store->open(fresh[1], Access::kRead)), Values(2 * kPage, 7));
  EXPECT_EQ(values_of(store->open(fresh[2], Access::kRead)), Values(kPage, 8));
}

TEST(DiskStore, ItsFileHasNoNameAndGoesWithIt) {
  const ScratchFolder folder;
  auto store = make_disk_store(folder.path());
  fill(store->open(store->create(DType::kFloat32, 128), Access::kUpdate), 1);
  store->flush();
  EXPECT_TRUE(std::filesystem::is_empty(folder.path()));
  EXPECT_EQ(scratch_files_in(folder.path()).size(), 1);
  store.reset();
  EXPECT_EQ(scratch_files_in(folder.path()).size(), 0);
}

TEST(DiskStore, TooLittleSpaceIsFoundBeforeAnyIsTaken) {
  const ScratchFolder folder;
  const auto store = make_disk_store(folder.path());
  store->create(DType::kFloat32, std::int64_t{1} << 50);
  EXPECT_THAT(thrown<InvalidInput>([&] { store->reserve(0); }),
              AllOf(HasSubstr("too little space"), HasSubstr(folder.path()), HasSubstr("is free")));
  EXPECT_EQ(std::filesystem::file_size(scratch_files_in(folder.path()).at(0)), 0);
}

TEST(DiskStore, AFailedReadLastsUntilItIsForgotten) {
  const ScratchFolder folder;
  const auto store = make_disk_store(folder.path());
  const std::size_t array = store->create(DType::kFloat32, 128);
  fill(store->open(array, Access::kUpdate), 1);
  store->flush();
  cut_scratch_files(folder.path());
  store->open(array, Access::kUpdate);
  store->flush();
  EXPECT_THAT(store->failure(), AllOf(HasSubstr("reading"), HasSubstr("cut short")));

  store->forget_failure();
  fill(store->open(array, Access::kOverwrite), 3);
  store->flush();
  EXPECT_EQ(values_of(store->open(array, Access::kRead)), Values(128, 3));
  EXPECT_EQ(store->failure(), "");
}

TEST(DiskStore, AFailedWriteShowsByTheFlush) {
  const ScratchFolder folder;
  const auto store = make_disk_store(folder.path());
  const std::size_t array = store->create(DType::kFloat32, 128);
  refuse_writes_to_scratch_files(folder.path());
  fill(store->open(array, Access::kUpdate), 1);
  store->flush();
  EXPECT_THAT(store->failure(), AllOf(HasSubstr("writing"), HasSubstr(folder.path())));
}

}  // namespace
}  // namespace shardwise::test
