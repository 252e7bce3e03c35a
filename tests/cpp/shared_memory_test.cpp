#include "comm/shared_memory.h"

#include <gmock/gmock.h>
#include <sys/resource.h>

#include <latch>

#include "comm/conformance.h"
#include "comm/messages.h"
#include "shardwise/error.h"
#include "support/numbers.h"
#include "support/thread_ranks.h"
#include "support/thrown.h"

namespace shardwise::test {
namespace {

using namespace std::chrono_literals;
using testing::Each;
using testing::HasSubstr;

/// Rings so small that nearly every message wraps around many times.
constexpr std::int64_t kTiny = 256;

TEST(SharedMemory, PassesTheTransportSuiteWithAnyRingSize) {
  for (const int count : {2, 3, 5}) {
    for (const std::int64_t bytes : {std::int64_t{4096}, kSharedBytesPerRank}) {
      for_each_rank(count, [&](const Ranks& threads) {
        const Ranks ranks = with_shared_memory(threads, {kTimeout}, bytes);
        EXPECT_THAT(ranks->name(), testing::EndsWith("and shared memory"));
        for (const ConformanceCheck& check : conformance_checks()) check.run(*ranks);
      });
    }
  }
}

// A rank that serves a prefetch waits for it at once, while the others go on to their next roll
// call.
TEST(SharedMemory, AWaitNeedsNoMoreOfThePeersThanTheirStart) {
  for_each_rank(3, [](const Ranks& threads) {
    const Ranks ranks = with_shared_memory(threads, {10s}, kTiny);
    const TensorView data = make_tensor(Values(3000, ranks->rank()), DType::kFloat32);
    const TensorView copy = make_tensor(Values(3000, ranks->rank()), DType::kFloat32);
    const Pending gather = ranks->all_gather(data);
    const Pending broadcast = ranks->broadcast(copy, 1);
    const auto wait = [&] {
      broadcast->wait();
      gather->wait();
    };
    if (ranks->rank() == 0) wait();
    gather_values(*threads, 0);
    if (ranks->rank() != 0) wait();
    for (int i = 0; i < 3000; ++i) ASSERT_EQ(values_of(data.slice(i, 1))[0], i / 1000);
    EXPECT_THAT(values_of(copy), Each(1));
  });
}

TEST(SharedMemory, ARankThatLeavesIsNoticedLongBeforeTheTimeout) {
  for_each_rank(2, [](const Ranks& threads) {
    const Ranks ranks = with_shared_memory(threads, {1h});
    // What it wrote before it left still arrives.
    EXPECT_EQ(broadcast_text(*ranks, ranks->rank() == 1 ? "goodbye" : "", 1), "goodbye");
    if (ranks->rank() == 1) return;
    EXPECT_THAT(thrown<CommunicationError>([&] { gather_values(*ranks, 0); }),
                HasSubstr("rank 1 is gone"));
  });
}

TEST(SharedMemory, AWaitEndsAtTheTimeoutOrWhenTheHostSaysSo) {
  std::latch both_done(2);
  for_each_rank(2, [&](const Ranks& threads) {
    const Ranks hasty = with_shared_memory(threads, {20ms});
    const Ranks interrupted = with_shared_memory(threads, {1h, [] { throw Error("Ctrl-C"); }});
    if (threads->rank() == 0) {
      EXPECT_THAT(thrown<CommunicationError>([&] { gather_values(*hasty, 0); }),
                  HasSubstr("rank 1 timed out"));
      EXPECT_EQ(thrown<Error>([&] { gather_values(*interrupted, 0); }), "Ctrl-C");
    }
    both_done.arrive_and_wait();
  });
}

TEST(Wait, SpeaksOnceAfterAMinuteAndNamesWhoIsMissing) {
  const WaitPolicy policy;
  const CurrentCall call("forward", "'blocks.1'");
  const CurrentCall inner("backward");
  Wait wait(policy, 3);
  const auto missing = [] { return std::vector{1, 4}; };
  const auto said_after = [&](Wait::Duration waited) {
    testing::internal::CaptureStderr();
    wait.check(waited, missing);
    return testing::internal::GetCapturedStderr();
  };
  EXPECT_EQ(said_after(59s), "");
  EXPECT_EQ(said_after(60s),
            "shardwise: rank 3 has waited 60 s in the forward of 'blocks.1' for ranks 1, 4, and "
            "gives up after 1800 s\n");
  EXPECT_EQ(said_after(29min), "");
  EXPECT_THAT(thrown<CommunicationError>([&] { wait.check(31min, missing); }),
              HasSubstr("the wait for ranks 1, 4 timed out after 1800 s"));
}

TEST(SharedMemory, WithoutRoomForItTheTransportGoesOnAndSaysWhy) {
  rlimit before{};
  ASSERT_EQ(getrlimit(RLIMIT_FSIZE, &before), 0);
  const rlimit small{1 << 20, before.rlim_max};
  ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &small), 0);
  const auto names = run_on_ranks(3, [](const Ranks& threads) {
    const Ranks ranks = with_shared_memory(threads, {kTimeout});
    for (const ConformanceCheck& check : conformance_checks()) check.run(*ranks);
    return ranks->name();
  });
  setrlimit(RLIMIT_FSIZE, &before);
  EXPECT_THAT(names, Each(HasSubstr("no shared memory: ")));
  EXPECT_THAT(names, Each(HasSubstr("limit on file sizes")));
}

}  // namespace
}  // namespace shardwise::test
