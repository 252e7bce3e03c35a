#include "shardwise/mpi.h"

#include <gmock/gmock.h>

#include "comm/conformance.h"
#include "support/thrown.h"
#include "support/training.h"

namespace shardwise::test {
namespace {

using namespace std::chrono_literals;
using testing::AllOf;
using testing::HasSubstr;

Ranks world() { return mpi_communicator(MPI_COMM_WORLD, kTimeout); }

TEST(Mpi, PassesTheTransportSuite) {
  for (const ConformanceCheck& check : conformance_checks()) {
    EXPECT_NO_THROW(check.run(*world())) << check.name;
  }
}

TEST(Mpi, TrainsLikeOneProcess) {
  const Training training{.rule = {"lamb", "lamb", {{"lr", 0.1}}},
                          .tensors = awkward_tensors(precisions().back().dtypes),
                          .clip_norm = 1};
  const Expected expected = train_reference(training);
  const Bits alone = bits_of(train(training, {}, single_rank()).masters);
  for (const int stage : {0, 1, 2, 3}) {
    SCOPED_TRACE(testing::Message() << "stage " << stage);
    Options options{.stage = stage, .reduction = Reduction::kOrdered, .bucket_size = 256};
    EXPECT_EQ(bits_of(train(training, options, world()).masters), alone);
    options.reduction = Reduction::kNative;
    EXPECT_LE(expected.reference.error_of(train(training, options, world()).masters), kTolerance);
  }
}

TEST(Mpi, RaisesOneRanksMistakeOnAll) {
  const Ranks ranks = world();
  const ToyModel model({{"w", 1}});
  const double rate = ranks->rank() == ranks->size() - 1 ? -1 : 1;
  const auto set_up = [&] {
    const Engine engine("sgd", model.parameters(), {{{"lr", rate}}}, {}, ranks);
  };
  EXPECT_THAT(thrown<InvalidInput>(set_up), HasSubstr("lr must be"));
}

TEST(Mpi, TimesOutOnARankThatDoesNotStep) {
  // Long enough for a busy machine to get through the set-up, which has the same limit.
  const Ranks ranks = mpi_communicator(MPI_COMM_WORLD, 2s);
  if (ranks->size() == 1) GTEST_SKIP() << "one rank waits for nobody";
  const ToyModel model({{"w", 1}});
  Engine engine("sgd", model.parameters(), {{}}, {}, ranks);
  if (ranks->rank() != 1) {
    testing::internal::CaptureStderr();
    const std::string message = thrown<CommunicationError>([&] { engine.step(); });
    EXPECT_THAT(testing::internal::GetCapturedStderr(), HasSubstr("has waited 1 s in step"));
    EXPECT_THAT(message, AllOf(HasSubstr("in step"), HasSubstr("timed out after 2 s")));
  }
  MPI_Barrier(MPI_COMM_WORLD);
}

}  // namespace
}  // namespace shardwise::test
