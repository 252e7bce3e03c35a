#include "schedule/recording_ranks.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <stdexcept>
#include <string>
#include <utility>

namespace shardwise::schedule {
namespace {

using Kind = Collective::Kind;

bool is_on_host(const TensorView& view) { return view.device == Device::kCpu; }

/// Changes the 64-bit integer at the start of `view`, which need not be aligned.
template <class Change>
void change_word(const TensorView& view, const Change& change) {
  std::uint64_t word = 0;
  std::memcpy(&word, view.data, sizeof(word));
  word = change(word);
  std::memcpy(view.data, &word, sizeof(word));
}

class RecordingRanks final : public Communicator {
 public:
  RecordingRanks(Trace& trace, int size, bool awaits_survey)
      : trace_(trace), size_(size), awaits_survey_(awaits_survey) {}

  [[nodiscard]] std::string name() const override { return "ranks that only record"; }
  [[nodiscard]] int rank() const override { return 0; }
  [[nodiscard]] int size() const override { return size_; }

  std::shared_ptr<Communicator> split(std::span<const int> members) override {
    return std::make_shared<RecordingRanks>(trace_, members.size(), /*awaits_survey=*/false);
  }

  Pending all_to_all(const TensorView& send, std::span<const std::int64_t> send_counts,
                     const TensorView& receive,
                     std::span<const std::int64_t> /*receive_counts*/) override {
    if (is_on_host(send)) refuse_host_tensors();
    const std::int64_t sent = std::reduce(send_counts.begin() + 1, send_counts.end());
    return record(Kind::kAllToAll, sent * item_size(send.dtype), send, receive);
  }

  Pending send_and_receive(std::span<const Pieces> /*send*/,
                           std::span<const Pieces> /*receive*/) override {
    refuse_host_tensors();
  }

  Pending all_gather(const TensorView& data) override {
    if (is_on_host(data) && data.size > 0) echo_shares(data);
    return record(Kind::kAllGather, data.bytes(), data);
  }

  Pending reduce_scatter(const TensorView& send, const TensorView& receive) override {
    if (is_on_host(send)) refuse_host_tensors();
    return record(Kind::kReduceScatter, send.bytes(), send, receive);
  }

  Pending sum_integers(const TensorView& data) override {
    const std::int64_t stride = sizeof(std::uint64_t) / item_size(data.dtype);
    for (std::int64_t at = 0; is_on_host(data) && at < data.size; at += stride) {
      change_word(data.slice(at, stride), [&](std::uint64_t word) { return word * size_; });
    }
    return record(Kind::kAllReduce, data.bytes(), data);
  }

  Pending broadcast(const TensorView& data, int /*root*/) override {
    return record(Kind::kBroadcast, data.bytes(), data);
  }

 private:
  [[noreturn]] static void refuse_host_tensors() {
    throw std::logic_error("only a model that stays on the GPU can be recorded");
  }

  void echo_shares(const TensorView& data) {
    // An engine's first message is that of survey_nodes(), which starts with its node's digest.
    const bool is_survey = std::exchange(awaits_survey_, false);
    const std::int64_t share = data.size / size_;
    for (int rank = 1; rank < size_; ++rank) {
      const TensorView theirs = data.slice(rank * share, share);
      std::memcpy(theirs.data, data.data, theirs.bytes());
      if (!is_survey) continue;
      change_word(theirs, [&](std::uint64_t node) { return node + rank / kRanksPerNode; });
    }
  }

  /// The transfer holds the buffers as a real one does, so the engine cannot reuse them early.
  Pending record(Kind kind, std::int64_t bytes, const TensorView& data,
                 const TensorView& other = {}) {
    const bool on_host = is_on_host(data);
    const auto caller = on_host ? std::nullopt : std::optional(trace_.current_stream);
    const EventId id = trace_.add(Collective{kind, size_, bytes, caller});
    return make_transfer([&trace = trace_, id, on_host, buffers = std::pair(data, other)] {
      on_host ? trace.add(HostWait{id}) : trace.add(StreamWait{trace.current_stream, id});
    });
  }

  Trace& trace_;
  int size_;
  bool awaits_survey_;
};

}  // namespace

std::shared_ptr<Communicator> recording_ranks(Trace& trace, int ranks) {
  return std::make_shared<RecordingRanks>(trace, ranks, /*awaits_survey=*/true);
}

}  // namespace shardwise::schedule
