#include "schedule/fsdp2.h"

#include <optional>
#include <utility>
#include <vector>

#include "util/lists.h"

namespace shardwise::schedule {
namespace {

using Kind = Collective::Kind;

constexpr std::int64_t kHalf = item_size(DType::kBFloat16);
constexpr std::int64_t kFloat = item_size(DType::kFloat32);

class Fsdp2 {
 public:
  Fsdp2(const Job& job, DType reduce_dtype)
      : job_(job),
        reduce_dtype_(reduce_dtype),
        reshard_after_(job.options.stage == 3 ? job.options.reshard_after : ReshardAfter::kStep),
        root_{size_of(model_.embedding) + size_of(model_.head)},
        blocks_(mapped(model_.blocks, [&](const auto& block) { return Group{size_of(block)}; })) {}

  Trace run() && {
    for (std::size_t number = 0; number < kRecordedSteps; ++number) {
      trace_.begin_step();
      for (int micro_batch = 0; micro_batch < job_.micro_batches; ++micro_batch) {
        forward();
        backward();
      }
      step();
    }
    return std::move(trace_);
  }

 private:
  /// These are the parameters of one call of fully_shard().
  struct Group {
    std::int64_t size = 0;
    bool is_gathered = false;
    std::optional<EventId> all_gather = {};
  };

  [[nodiscard]] std::int64_t size_of(const Model::Positions& tensors) const {
    return sum_over(tensors, [&](std::size_t tensor) { return model_.weights[tensor].size; });
  }

  void compute(const Model::Positions& tensors, int products) {
    for (const std::size_t tensor : tensors) {
      add_compute(trace_, model_.weights[tensor], products * job_.tokens);
    }
  }

  void kernel(std::int64_t bytes) { trace_.add(Kernel{Stream::kCompute, bytes}); }

  /// The shard is cast into the message on another stream.
  void start_all_gather(Group& group) {
    if (group.is_gathered || group.all_gather) return;
    trace_.wait_stream(Stream::kSide, Stream::kCompute);
    trace_.add(Kernel{Stream::kSide, group.size / job_.ranks * (kFloat + kHalf)});
    group.all_gather =
        trace_.add(Collective{Kind::kAllGather, job_.ranks, group.size * kHalf, Stream::kSide});
  }

  /// The compute stream copies the message out into the parameters.
  void unshard(Group& group) {
    start_all_gather(group);
    if (!group.all_gather) return;
    trace_.add(StreamWait{Stream::kCompute, *group.all_gather});
    kernel(group.size * 2 * kHalf);
    group = {.size = group.size, .is_gathered = true};
  }

  void wait_for_reduce_scatter() {
    if (reduce_scatter_) trace_.add(StreamWait{Stream::kCompute, *reduce_scatter_});
    reduce_scatter_.reset();
  }

  /// One input buffer is in flight at a time, and the compute stream fills it.
  void post_backward(Group& group) {
    if (reshard_after_ != ReshardAfter::kStep) group.is_gathered = false;
    wait_for_reduce_scatter();
    const std::int64_t bytes = group.size * item_size(reduce_dtype_);
    kernel(group.size * kHalf + bytes);
    reduce_scatter_ =
        trace_.add(Collective{Kind::kReduceScatter, job_.ranks, bytes, Stream::kCompute});
  }

  void forward() {
    unshard(root_);
    for (std::size_t block = 0; block < blocks_.size(); ++block) {
      unshard(blocks_[block]);
      if (block + 1 < blocks_.size()) start_all_gather(blocks_[block + 1]);
      compute(model_.blocks[block], 1);
      if (reshard_after_ == ReshardAfter::kForward) blocks_[block].is_gathered = false;
    }
    compute(model_.head, 1);
  }

  void backward() {
    start_all_gather(blocks_.back());
    compute(model_.head, 2);
    for (std::size_t block = blocks_.size(); block-- > 0;) {
      unshard(blocks_[block]);
      if (block > 0) start_all_gather(blocks_[block - 1]);
      compute(model_.blocks[block], 2);
      post_backward(blocks_[block]);
    }
    post_backward(root_);
    wait_for_reduce_scatter();
  }

  /// The norm stays on the device, so the host waits for nothing.
  void step() {
    const std::int64_t shard = model_.size() / job_.ranks * kFloat;
    kernel(shard);
    const EventId norm =
        trace_.add(Collective{Kind::kAllReduce, job_.ranks, kFloat, Stream::kCompute});
    trace_.add(StreamWait{Stream::kCompute, norm});
    kernel(2 * shard);
    // AdamW reads the gradient, and updates the weight and two moments.
    kernel(7 * shard);
    root_.is_gathered = false;
    for (Group& block : blocks_) block.is_gathered = false;
  }

  const Job& job_;
  DType reduce_dtype_;
  ReshardAfter reshard_after_;
  Model model_{job_.architecture};
  Group root_;
  std::vector<Group> blocks_;
  std::optional<EventId> reduce_scatter_;
  Trace trace_;
};

}  // namespace

Trace model_fsdp2(const Job& job, DType reduce_dtype) { return Fsdp2(job, reduce_dtype).run(); }

}  // namespace shardwise::schedule
