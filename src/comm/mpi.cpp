#include "shardwise/mpi.h"

#include <array>
#include <limits>
#include <thread>
#include <vector>

#include "comm/communicator.h"
#include "comm/wait.h"
#include "shardwise/error.h"
#include "util/text.h"

namespace shardwise {
namespace {

using Timeout = std::chrono::milliseconds;

void check(int status, std::string_view call) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  throw CommunicationError(concat(call, " failed: ", text.data()));
}

int as_count(std::int64_t count) {
  if (count > std::numeric_limits<int>::max()) {
    throw Error(concat("MPI cannot carry a message of ", count, " items; lower bucket_size"));
  }
  return static_cast<int>(count);
}

int rank_in_job() {
  int rank = 0;
  check(MPI_Comm_rank(MPI_COMM_WORLD, &rank), "MPI_Comm_rank");
  return rank;
}

/// MPI may touch all of this until the request completes.
struct Operands {
  MPI_Request request = MPI_REQUEST_NULL;
  MPI_Comm duplicate = MPI_COMM_NULL;
  std::vector<TensorView> buffers;
  std::vector<int> send_runs;
  std::vector<int> receive_runs;
};

class MpiTransfer final : public Transfer {
 public:
  /// `start(operands)` makes the non-blocking call.
  template <class Start>
  MpiTransfer(std::string_view call, Timeout timeout, std::vector<TensorView> buffers,
              const Start& start)
      : call_(call), timeout_(timeout) {
    operands_->buffers = std::move(buffers);
    check(start(*operands_), call_);
  }

  MpiTransfer(const MpiTransfer&) = delete;
  MpiTransfer& operator=(const MpiTransfer&) = delete;

  ~MpiTransfer() override {
    // A collective cannot be cancelled, so the memory of an unfinished one is never safe to free.
    if (operands_->request != MPI_REQUEST_NULL) {
      [[maybe_unused]] const Operands* abandoned = operands_.release();
    }
  }

  // MPI has no wait with a time-out, and does not tell whom a collective is waiting for.
  void wait() override {
    const auto start = std::chrono::steady_clock::now();
    const WaitPolicy policy{timeout_};
    Wait wait(policy, rank_in_job());
    for (int done = 0;; std::this_thread::yield()) {
      check(MPI_Test(&operands_->request, &done, MPI_STATUS_IGNORE), call_);
      if (done != 0) return;
      wait.check(std::chrono::steady_clock::now() - start, [] { return std::vector<int>{}; });
    }
  }

  [[nodiscard]] MPI_Comm duplicate() const { return operands_->duplicate; }

 private:
  std::string_view call_;
  Timeout timeout_;
  std::unique_ptr<Operands> operands_ = std::make_unique<Operands>();
};

/// Returns byte counts, followed by their offsets.
std::vector<int> byte_runs(std::span<const std::int64_t> counts, DType dtype) {
  std::vector<int> runs(2 * counts.size());
  std::int64_t offset = 0;
  for (std::size_t rank = 0; rank < counts.size(); ++rank) {
    runs[rank] = as_count(counts[rank] * item_size(dtype));
    runs[counts.size() + rank] = as_count(offset);
    offset += runs[rank];
  }
  return runs;
}

class MpiCommunicator final : public Communicator {
 public:
  /// Takes over `comm`.
  MpiCommunicator(MPI_Comm comm, Timeout timeout) : comm_(comm), timeout_(timeout) {
    check(MPI_Comm_set_errhandler(comm_, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
    check(MPI_Comm_rank(comm_, &rank_), "MPI_Comm_rank");
    check(MPI_Comm_size(comm_, &size_), "MPI_Comm_size");
  }

  MpiCommunicator(const MpiCommunicator&) = delete;
  MpiCommunicator& operator=(const MpiCommunicator&) = delete;

  ~MpiCommunicator() override {
    int finalized = 0;
    MPI_Finalized(&finalized);
    if (finalized == 0) MPI_Comm_free(&comm_);
  }

  [[nodiscard]] std::string name() const override { return "MPI"; }
  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }

  std::shared_ptr<Communicator> split(std::span<const int> members) override {
    // The split itself blocks with no time-out, so first see that everybody has come.
    start("MPI_Ibarrier", {}, [&](Operands& o) { return MPI_Ibarrier(comm_, &o.request); })->wait();
    MPI_Comm subgroup = MPI_COMM_NULL;
    check(MPI_Comm_split(comm_, members.front(), rank_, &subgroup), "MPI_Comm_split");
    return std::make_shared<MpiCommunicator>(subgroup, timeout_);
  }

  Pending all_to_all(const TensorView& send, std::span<const std::int64_t> send_counts,
                     const TensorView& receive,
                     std::span<const std::int64_t> receive_counts) override {
    return start("MPI_Ialltoallv", {send, receive}, [&](Operands& o) {
      o.send_runs = byte_runs(send_counts, send.dtype);
      o.receive_runs = byte_runs(receive_counts, receive.dtype);
      return MPI_Ialltoallv(send.data, o.send_runs.data(), o.send_runs.data() + size_, MPI_BYTE,
                            receive.data, o.receive_runs.data(), o.receive_runs.data() + size_,
                            MPI_BYTE, comm_, &o.request);
    });
  }

  // MPI keeps the messages between two ranks in order, so one tag serves all.
  Pending send_and_receive(std::span<const Pieces> send, std::span<const Pieces> receive) override {
    std::vector<Pending> parts;
    const auto start_all = [&](std::string_view call, auto begin, std::span<const Pieces> by_rank) {
      for (int peer = 0; peer < size_; ++peer) {
        for (const TensorView& piece : by_rank[peer]) {
          parts.push_back(start(call, {piece}, [&](Operands& o) {
            return begin(piece.data, as_count(piece.bytes()), MPI_BYTE, peer, 0, comm_, &o.request);
          }));
        }
      }
    };
    start_all("MPI_Irecv", MPI_Irecv, receive);
    start_all("MPI_Isend", MPI_Isend, send);
    return make_transfer([all = std::move(parts)] {
      for (const Pending& part : all) part->wait();
    });
  }

  Pending all_gather(const TensorView& data) override {
    return start("MPI_Iallgather", {data}, [&](Operands& o) {
      return MPI_Iallgather(MPI_IN_PLACE, 0, MPI_BYTE, data.data, as_count(data.bytes() / size_),
                            MPI_BYTE, comm_, &o.request);
    });
  }

  Pending reduce_scatter(const TensorView& send, const TensorView& receive) override {
    return start("MPI_Ireduce_scatter_block", {send, receive}, [&](Operands& o) {
      return MPI_Ireduce_scatter_block(send.data, receive.data, as_count(receive.size), MPI_FLOAT,
                                       MPI_SUM, comm_, &o.request);
    });
  }

  Pending sum_integers(const TensorView& data) override {
    return start("MPI_Iallreduce", {data}, [&](Operands& o) {
      return MPI_Iallreduce(MPI_IN_PLACE, data.data, as_count(data.bytes() / 8), MPI_UINT64_T,
                            MPI_SUM, comm_, &o.request);
    });
  }

  Pending broadcast(const TensorView& data, int root) override {
    return start("MPI_Ibcast", {data}, [&](Operands& o) {
      return MPI_Ibcast(data.data, as_count(data.bytes()), MPI_BYTE, root, comm_, &o.request);
    });
  }

 private:
  template <class Start>
  Pending start(std::string_view call, std::vector<TensorView> buffers, const Start& begin) {
    for (const TensorView& buffer : buffers) {
      if (buffer.device == Device::kCpu) continue;
      throw InvalidInput(
          "the MPI transport carries host memory only, but the parameters are on a CUDA device; "
          "several GPUs need the Python package, which uses NCCL");
    }
    return std::make_unique<MpiTransfer>(call, timeout_, std::move(buffers), begin);
  }

  MPI_Comm comm_;
  Timeout timeout_;
  int rank_ = 0;
  int size_ = 1;
};

}  // namespace

std::shared_ptr<Communicator> mpi_communicator(MPI_Comm comm, Timeout timeout) {
  int initialized = 0;
  MPI_Initialized(&initialized);
  if (initialized == 0) throw InvalidInput("call MPI_Init before mpi_communicator");
  const CurrentCall call("mpi_communicator");
  MpiTransfer arrival("MPI_Comm_idup", timeout, {},
                      [&](Operands& o) { return MPI_Comm_idup(comm, &o.duplicate, &o.request); });
  arrival.wait();
  return std::make_shared<MpiCommunicator>(arrival.duplicate(), timeout);
}

}  // namespace shardwise
