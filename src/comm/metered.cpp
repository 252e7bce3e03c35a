#include "comm/communicator.h"

namespace shardwise {
namespace {

class Metered final : public Communicator {
 public:
  Metered(std::shared_ptr<Communicator> inner, std::shared_ptr<std::int64_t> bytes_sent)
      : inner_(std::move(inner)), bytes_sent_(std::move(bytes_sent)) {}

  [[nodiscard]] std::string name() const override { return inner_->name(); }
  [[nodiscard]] int rank() const override { return inner_->rank(); }
  [[nodiscard]] int size() const override { return inner_->size(); }

  std::shared_ptr<Communicator> split(std::span<const int> members) override {
    return metered(inner_->split(members), bytes_sent_);
  }

  Pending all_to_all(const TensorView& send, std::span<const std::int64_t> send_counts,
                     const TensorView& receive,
                     std::span<const std::int64_t> receive_counts) override {
    *bytes_sent_ += (send.size - send_counts[rank()]) * item_size(send.dtype);
    return inner_->all_to_all(send, send_counts, receive, receive_counts);
  }

  Pending all_gather(const TensorView& data) override {
    *bytes_sent_ += others_shares(data);
    return inner_->all_gather(data);
  }

  Pending reduce_scatter(const TensorView& send, const TensorView& receive) override {
    *bytes_sent_ += others_shares(send);
    return inner_->reduce_scatter(send, receive);
  }

  Pending sum_integers(const TensorView& data) override {
    *bytes_sent_ += 2 * others_shares(data);
    return inner_->sum_integers(data);
  }

  Pending broadcast(const TensorView& data, int root) override {
    *bytes_sent_ += others_shares(data);
    return inner_->broadcast(data, root);
  }

 private:
  [[nodiscard]] std::int64_t others_shares(const TensorView& data) const {
    return data.bytes() - data.bytes() / size();
  }

  std::shared_ptr<Communicator> inner_;
  std::shared_ptr<std::int64_t> bytes_sent_;
};

}  // namespace

std::shared_ptr<Communicator> metered(std::shared_ptr<Communicator> inner,
                                      std::shared_ptr<std::int64_t> bytes_sent) {
  return std::make_shared<Metered>(std::move(inner), std::move(bytes_sent));
}

}  // namespace shardwise
