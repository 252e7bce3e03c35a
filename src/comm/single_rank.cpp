#include <cstring>

#include "comm/communicator.h"

namespace shardwise {
namespace {

class SingleRank final : public Communicator {
 public:
  [[nodiscard]] std::string name() const override { return "no transport"; }
  [[nodiscard]] int rank() const override { return 0; }
  [[nodiscard]] int size() const override { return 1; }

  std::shared_ptr<Communicator> split(std::span<const int> /*members*/) override {
    return single_rank();
  }

  Pending all_to_all(const TensorView& send, std::span<const std::int64_t> /*send_counts*/,
                     const TensorView& receive,
                     std::span<const std::int64_t> /*receive_counts*/) override {
    return reduce_scatter(send, receive);
  }

  Pending reduce_scatter(const TensorView& send, const TensorView& receive) override {
    if (send.size > 0) std::memcpy(receive.data, send.data, send.bytes());
    return finished();
  }

  Pending send_and_receive(std::span<const Pieces> /*send*/,
                           std::span<const Pieces> /*receive*/) override {
    return finished();
  }

  Pending all_gather(const TensorView& /*data*/) override { return finished(); }
  Pending sum_integers(const TensorView& /*data*/) override { return finished(); }
  Pending broadcast(const TensorView& /*data*/, int /*root*/) override { return finished(); }

 private:
  static Pending finished() {
    return make_transfer([] {});
  }
};

}  // namespace

std::shared_ptr<Communicator> single_rank() { return std::make_shared<SingleRank>(); }

}  // namespace shardwise
