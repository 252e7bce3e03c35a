#include "comm/shared_memory.h"

#include <cstring>
#include <numeric>
#include <utility>

#include "comm/pipes.h"
#include "util/lists.h"
#include "util/text.h"

namespace shardwise {
namespace {

using ByRank = std::vector<Pieces>;

ByRank cut(const TensorView& data, std::span<const std::int64_t> counts) {
  ByRank runs;
  std::int64_t at = 0;
  for (const std::int64_t count : counts) {
    runs.push_back({data.slice(at, count)});
    at += count;
  }
  return runs;
}

class SharedMemoryCommunicator final : public Communicator {
 public:
  SharedMemoryCommunicator(std::shared_ptr<Communicator> inner, WaitPolicy policy,
                           std::int64_t bytes_per_rank, std::vector<int> members)
      : inner_(std::move(inner)),
        policy_(std::move(policy)),
        bytes_per_rank_(bytes_per_rank),
        members_(std::move(members)) {
    if (members_.empty()) {
      members_.resize(inner_->size());
      std::iota(members_.begin(), members_.end(), 0);
    }
    pipes_ = Pipes::open(*inner_, members_, bytes_per_rank_, policy_, why_not_);
  }

  [[nodiscard]] std::string name() const override {
    if (pipes_) return inner_->name() + " and shared memory";
    if (why_not_.empty()) return inner_->name();
    return concat(inner_->name(), " (no shared memory: ", why_not_, ")");
  }

  [[nodiscard]] int rank() const override { return inner_->rank(); }
  [[nodiscard]] int size() const override { return inner_->size(); }
  void require_intact() override { inner_->require_intact(); }

  std::shared_ptr<Communicator> split(std::span<const int> members) override {
    return with_shared_memory(inner_->split(members), policy_, bytes_per_rank_,
                              mapped(members, [&](int member) { return members_[member]; }));
  }

  Pending all_to_all(const TensorView& send, std::span<const std::int64_t> send_counts,
                     const TensorView& receive,
                     std::span<const std::int64_t> receive_counts) override {
    if (!carries(send)) return inner_->all_to_all(send, send_counts, receive, receive_counts);
    const ByRank outgoing = cut(send, send_counts);
    const ByRank incoming = cut(receive, receive_counts);
    const TensorView& own = outgoing[rank()].front();
    if (own.size > 0) std::memcpy(incoming[rank()].front().data, own.data, own.bytes());
    return start(outgoing, incoming);
  }

  Pending send_and_receive(std::span<const Pieces> send, std::span<const Pieces> receive) override {
    return pipes_ ? start(send, receive) : inner_->send_and_receive(send, receive);
  }

  Pending all_gather(const TensorView& data) override {
    if (!carries(data)) return inner_->all_gather(data);
    const ByRank shares = cut(data, std::vector(size(), data.size / size()));
    return start(ByRank(size(), shares[rank()]), shares);
  }

  Pending reduce_scatter(const TensorView& send, const TensorView& receive) override {
    return inner_->reduce_scatter(send, receive);
  }

  Pending sum_integers(const TensorView& data) override {
    if (!carries(data)) return inner_->sum_integers(data);
    const std::size_t count = data.bytes() / sizeof(std::uint64_t);
    const auto terms = std::make_shared<std::vector<std::uint64_t>>(count * size());
    const TensorView all{terms->data(), data.bytes() * size(), DType::kByte, Device::kCpu, terms};
    // This rank's own term stays zero.
    return start(ByRank(size(), {data}), cut(all, std::vector(size(), data.bytes())), [=] {
      auto* sums = static_cast<std::uint64_t*>(data.data);
      for (std::size_t first = 0; first < terms->size(); first += count) {
        for (std::size_t i = 0; i < count; ++i) sums[i] += (*terms)[first + i];
      }
    });
  }

  Pending broadcast(const TensorView& data, int root) override {
    if (!carries(data)) return inner_->broadcast(data, root);
    ByRank incoming(size());
    incoming[root] = {data};
    return start(ByRank(size(), rank() == root ? Pieces{data} : Pieces{}), incoming);
  }

 private:
  [[nodiscard]] bool carries(const TensorView& data) const {
    return pipes_ != nullptr && data.device == Device::kCpu;
  }

  Pending start(std::span<const Pieces> outgoing, std::span<const Pieces> incoming,
                std::function<void()> then = {}) {
    require_intact();
    return make_transfer([pipes = pipes_, ticket = pipes_->post(outgoing, incoming),
                          after = std::move(then)]() mutable {
      pipes->wait(ticket);
      if (after) std::exchange(after, {})();
    });
  }

  std::shared_ptr<Communicator> inner_;
  WaitPolicy policy_;
  std::int64_t bytes_per_rank_;
  std::vector<int> members_;
  std::shared_ptr<Pipes> pipes_;
  std::string why_not_;
};

}  // namespace

std::shared_ptr<Communicator> with_shared_memory(std::shared_ptr<Communicator> inner,
                                                 const WaitPolicy& policy,
                                                 std::int64_t bytes_per_rank,
                                                 std::vector<int> members) {
  if (inner->size() == 1) return inner;
  return std::make_shared<SharedMemoryCommunicator>(std::move(inner), policy, bytes_per_rank,
                                                    std::move(members));
}

}  // namespace shardwise
