// The counts and the prediction are checked here on traces short enough to work out on paper.
#include <gtest/gtest.h>

#include "schedule/counts.h"
#include "schedule/prediction.h"
#include "schedule/recording_gpu.h"

namespace shardwise::schedule {
namespace {

constexpr std::int64_t kBillion = 1'000'000'000;

/// A unit of work takes a second at these rates, and nothing else takes any time.
constexpr Rates kRates = {.tflops = 1,
                          .memory_gb_per_s = 1,
                          .link_gb_per_s = 1,
                          .network_gb_per_s = 1,
                          .hop_us = 0,
                          .host_hop_us = 1e6,
                          .host_gb_per_s = 1,
                          .launch_us = 0,
                          .start_us = 0};

class ShortTrace : public testing::Test {
 protected:
  ShortTrace() { trace.begin_step(); }

  void compute(double units = 1) { trace.add(Compute{units * 1e12}); }
  void wait(EventId event, Stream on = Stream::kCompute) { trace.add(StreamWait{on, event}); }
  EventId exchange() { return trace.add(Collective{Collective::Kind::kAllGather, 2, 0}); }

  EventId send(std::int64_t units, Stream caller = Stream::kCompute) {
    return trace.add(Collective{Collective::Kind::kAllGather, 2, 2 * units * kBillion, caller});
  }

  Counts count() {
    if (trace.step_starts.size() == 1) trace.begin_step();
    return count_step(trace, 0);
  }

  std::int64_t overlapped_units() { return count().overlapped_bytes / kBillion; }

  template <class Step>
  double seconds_per(const Step& step) {
    trace = {};
    for (std::size_t i = 0; i < kRecordedSteps; ++i) {
      trace.begin_step();
      step();
    }
    return predict_seconds(trace, kRates);
  }

  Trace trace;
};

TEST_F(ShortTrace, OnlyComputeBetweenStartAndWaitOverlaps) {
  compute();
  const EventId exposed = send(1);
  trace.add(Kernel{Stream::kCompute, kBillion});
  wait(exposed);
  const EventId hidden = send(2);
  compute();
  wait(hidden);
  EXPECT_EQ(overlapped_units(), 2);
  EXPECT_EQ(count().bytes_sent, 3 * kBillion);
  EXPECT_EQ(count().data_collectives, 2);
  EXPECT_EQ(count().launches, 1);
}

TEST_F(ShortTrace, AWaitForOneCollectiveIsAWaitForAllBeforeIt) {
  const EventId first = send(1);
  wait(send(2));
  compute();
  wait(first);
  EXPECT_EQ(overlapped_units(), 0);
}

TEST_F(ShortTrace, AMarkPassesAWaitOnIntoTheNextStep) {
  wait(send(1, Stream::kSide), Stream::kSide);
  const EventId mark = trace.add(Mark{Stream::kSide});
  wait(send(2, Stream::kSide), Stream::kSide);
  trace.begin_step();
  wait(mark);
  compute();
  EXPECT_EQ(overlapped_units(), 2);
}

TEST_F(ShortTrace, AHostThatWaitsHoldsTheComputeUp) {
  wait(send(1, Stream::kSide), Stream::kSide);
  trace.add(HostWait{trace.add(Mark{Stream::kSide})});
  compute();
  EXPECT_EQ(overlapped_units(), 0);
  EXPECT_EQ(count().device_waits, 1);
}

TEST_F(ShortTrace, TheEnginesNextCallOnTheComputeStreamWaitsForTheSideStream) {
  RecordingGpu platform(trace);
  const auto accelerator = platform.open(0);
  trace.current_stream = Stream::kSide;
  const auto mark = accelerator->mark(gpu::Queue::kWork);
  wait(send(1, Stream::kSide), Stream::kSide);
  trace.current_stream = Stream::kCompute;
  accelerator->wait_for(*mark);
  compute();

  wait(send(2, Stream::kSide), Stream::kSide);
  accelerator->launch(gpu::Batch<gpu::MoveJob>{});
  compute();
  EXPECT_EQ(overlapped_units(), 1);
}

TEST_F(ShortTrace, AnExchangeBlocksUnlessComputeFollowsItsStart) {
  compute();
  trace.add(HostWait{exchange()});
  trace.add(HostWait{exchange()});
  const EventId early = exchange();
  compute();
  trace.add(HostWait{early});
  EXPECT_EQ(count(), (Counts{.blocking_exchanges = 2, .other_exchanges = 1}));
}

TEST_F(ShortTrace, APredictionHidesACollectiveOnlyForAsLongAsTheComputeLasts) {
  const auto beside_compute = [&](std::int64_t units) {
    return seconds_per([&] {
      const EventId collective = send(units);
      compute(3);
      wait(collective);
    });
  };
  EXPECT_DOUBLE_EQ(beside_compute(2), 3);
  EXPECT_DOUBLE_EQ(beside_compute(5), 5);
  EXPECT_DOUBLE_EQ(compute_seconds(trace, kRates), 3);
}

TEST_F(ShortTrace, APredictionRunsCollectivesInTurnAfterTheirCallersWork) {
  const auto step = [&] {
    compute(3);
    send(1);
    wait(send(2));
  };
  EXPECT_DOUBLE_EQ(seconds_per(step), 6);
}

TEST_F(ShortTrace, APredictionChargesAnExchangeOnlyWhereTheDeviceHasRunDry) {
  const auto with_exchange = [&](bool reads) {
    return seconds_per([&] {
      compute(3);
      if (reads) trace.add(HostWait{trace.add(Mark{})});
      trace.add(HostWait{exchange()});
    });
  };
  EXPECT_DOUBLE_EQ(with_exchange(false), 3);
  EXPECT_DOUBLE_EQ(with_exchange(true), 4);
}

TEST_F(ShortTrace, APredictionChargesTheModelForKernelsBesideIt) {
  const auto step = [&] {
    compute(3);
    trace.add(Kernel{Stream::kSide, kBillion});
  };
  EXPECT_DOUBLE_EQ(seconds_per(step), 4);
}

}  // namespace
}  // namespace shardwise::schedule
