#include "comm/communicator.h"
#include "util/lists.h"
#include "util/profiler.h"

namespace shardwise {
namespace {

using Clock = std::chrono::steady_clock;

class Metered final : public Communicator {
 public:
  Metered(std::shared_ptr<Communicator> inner, std::shared_ptr<Traffic> traffic)
      : inner_(std::move(inner)), traffic_(std::move(traffic)) {}

  [[nodiscard]] std::string name() const override { return inner_->name(); }
  [[nodiscard]] int rank() const override { return inner_->rank(); }
  [[nodiscard]] int size() const override { return inner_->size(); }
  void require_intact() override { inner_->require_intact(); }

  std::shared_ptr<Communicator> split(std::span<const int> members) override {
    return metered(inner_->split(members), traffic_);
  }

  Pending all_to_all(const TensorView& send, std::span<const std::int64_t> send_counts,
                     const TensorView& receive,
                     std::span<const std::int64_t> receive_counts) override {
    return count((send.size - send_counts[rank()]) * item_size(send.dtype),
                 [&] { return inner_->all_to_all(send, send_counts, receive, receive_counts); });
  }

  Pending send_and_receive(std::span<const Pieces> send, std::span<const Pieces> receive) override {
    const auto bytes = [](const Pieces& pieces) { return sum_over(pieces, &TensorView::bytes); };
    return count(sum_over(send, bytes), [&] { return inner_->send_and_receive(send, receive); });
  }

  Pending all_gather(const TensorView& data) override {
    return count(others_shares(data), [&] { return inner_->all_gather(data); });
  }

  Pending reduce_scatter(const TensorView& send, const TensorView& receive) override {
    return count(others_shares(send), [&] { return inner_->reduce_scatter(send, receive); });
  }

  Pending sum_integers(const TensorView& data) override {
    return count(2 * others_shares(data), [&] { return inner_->sum_integers(data); });
  }

  Pending broadcast(const TensorView& data, int root) override {
    return count(others_shares(data), [&] { return inner_->broadcast(data, root); });
  }

 private:
  [[nodiscard]] std::int64_t others_shares(const TensorView& data) const {
    return data.bytes() - data.bytes() / size();
  }

  /// The start is timed too, since over shared memory it waits for room.
  template <class Start>
  Pending count(std::int64_t bytes, const Start& start) {
    traffic_->bytes_sent += bytes;
    const Clock::time_point started = Clock::now();
    Pending inner = start();
    traffic_->waited += Clock::now() - started;
    return make_transfer([transfer = std::move(inner), traffic = traffic_] {
      const ProfilerRange range("wait");
      const Clock::time_point began = Clock::now();
      transfer->wait();
      traffic->waited += Clock::now() - began;
    });
  }

  std::shared_ptr<Communicator> inner_;
  std::shared_ptr<Traffic> traffic_;
};

}  // namespace

std::shared_ptr<Communicator> metered(std::shared_ptr<Communicator> inner,
                                      std::shared_ptr<Traffic> traffic) {
  if (inner->size() == 1) return inner;
  return std::make_shared<Metered>(std::move(inner), std::move(traffic));
}

}  // namespace shardwise
