#include "schedule/prediction.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

namespace shardwise::schedule {
namespace {

using Kind = Collective::Kind;

constexpr double kMicro = 1e-6;
constexpr double kGiga = 1e9;
constexpr double kTera = 1e12;

double seconds_for(std::int64_t bytes, double gb_per_s) {
  return static_cast<double>(bytes) / (gb_per_s * kGiga);
}

double seconds_for(const Compute& compute, const Rates& rates) {
  return compute.flops / (rates.tflops * kTera);
}

/// An all-reduce goes up and down a tree, an all-to-all is direct, and the rest go round a ring.
double hops_of(const Collective& collective) {
  if (collective.kind == Kind::kAllReduce) return 2 * std::ceil(std::log2(collective.ranks));
  return collective.kind == Kind::kAllToAll ? 1 : collective.ranks - 1;
}

double seconds_on_device(const Collective& collective, const Rates& rates) {
  double rate = rates.link_gb_per_s;
  if (collective.ranks > kRanksPerNode) {
    // A ring leaves each node once, but in an all-to-all every rank sends over the network.
    const int senders = collective.kind == Kind::kAllToAll ? kRanksPerNode : 1;
    rate = std::min(rate, rates.network_gb_per_s / senders);
  }
  return hops_of(collective) * rates.hop_us * kMicro + seconds_for(collective.bytes_sent(), rate);
}

double seconds_on_host(const Collective& collective, const Rates& rates) {
  return (collective.ranks - 1) * rates.host_hop_us * kMicro +
         seconds_for(collective.bytes_sent(), rates.host_gb_per_s);
}

/// Each call queues one event, and returns the time at which it is done.
class Timeline {
 public:
  explicit Timeline(const Rates& rates) : rates_(rates) {}

  double add(const Event& event) {
    return ends_.emplace_back(std::visit([this](const auto& any) { return play(any); }, event));
  }

 private:
  double play(const Compute& compute) {
    host_ += rates_.launch_us * kMicro;
    return free_at(Stream::kCompute) += seconds_for(compute, rates_);
  }

  double play(const Kernel& kernel) {
    host_ += rates_.launch_us * kMicro;
    const double seconds = seconds_for(kernel.bytes, rates_.memory_gb_per_s);
    // Streams share one GPU, so the model loses the time of a kernel that runs beside it.
    if (kernel.stream != Stream::kCompute) free_at(Stream::kCompute) += seconds;
    return free_at(kernel.stream) += seconds;
  }

  double play(const Collective& collective) {
    host_ += rates_.start_us * kMicro;
    if (collective.caller) {
      const double start = std::max(device_collectives_, free_at(*collective.caller));
      return device_collectives_ = start + seconds_on_device(collective, rates_);
    }
    const double start = std::max(host_collectives_, host_);
    return host_collectives_ = start + seconds_on_host(collective, rates_);
  }

  double play(const Mark& mark) { return free_at(mark.stream); }

  double play(const StreamWait& wait) {
    double& stream = free_at(wait.stream);
    return stream = std::max(stream, ends_[wait.event]);
  }

  double play(const HostWait& wait) { return host_ = std::max(host_, ends_[wait.event]); }

  /// Nothing can start on a stream before the host has queued it.
  double& free_at(Stream stream) {
    double& time = streams_[static_cast<std::size_t>(stream)];
    return time = std::max(time, host_);
  }

  Rates rates_;
  std::vector<double> ends_;
  double host_ = 0;
  double host_collectives_ = 0;
  double device_collectives_ = 0;
  std::array<double, kStreams> streams_ = {};
};

}  // namespace

double predict_seconds(const Trace& trace, const Rates& rates, std::size_t step) {
  Timeline timeline(rates);
  std::vector<double> compute_ends(trace.step_starts.size());
  for (EventId id = 0; id < trace.events.size(); ++id) {
    const double end = timeline.add(trace.events[id]);
    if (trace.get_if<Compute>(id) == nullptr) continue;
    const auto begun = std::ranges::upper_bound(trace.step_starts, id) - trace.step_starts.begin();
    compute_ends.at(begun - 1) = end;
  }
  return compute_ends.at(step + 1) - compute_ends.at(step);
}

double compute_seconds(const Trace& trace, const Rates& rates, std::size_t step) {
  double seconds = 0;
  for (EventId id = trace.step_starts.at(step); id < trace.step_starts.at(step + 1); ++id) {
    if (const auto* compute = trace.get_if<Compute>(id)) seconds += seconds_for(*compute, rates);
  }
  return seconds;
}

}  // namespace shardwise::schedule
