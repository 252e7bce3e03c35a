#pragma once

#include <cstddef>
#include <functional>
#include <span>
#include <vector>

#include "engine/context/buffer_pool.h"
#include "layout/layout.h"

namespace shardwise {

/// Gives the full tensor of an index, or a view without data for one that this rank does not want.
using FullTensorOf = std::function<TensorView(std::size_t tensor)>;

/// Returns the copies from `flat`, which holds just `range` of a bucket, to the full tensors.
std::vector<Copy> unpacking(const Bucket& bucket, Range range, const TensorView& flat,
                            const FullTensorOf& full);

/// All-gathers buckets within a shard group. A few are in flight at a time, so that the next ones
/// can be computed meanwhile. Starting one is collective.
class BucketAllGather {
 public:
  /// A message is a bucket whose all-gather is in flight.
  struct Message {
    Bucket bucket;
    TensorView buffer;
    Pending transfer;
  };

  BucketAllGather(Backend& backend, BufferPool& buffers, Communicator& shard_group)
      : backend_(backend), buffers_(buffers), shard_group_(shard_group) {}

  /// Starts from a flat shard, so the full tensors need no memory yet.
  [[nodiscard]] Message start(const Bucket& bucket, const TensorView& shard);

  /// Returns a number for wait(), after which the full tensors are filled.
  std::size_t receive(Message message, const FullTensorOf& full);

  /// Does start() and receive() in one, where this rank's shard is already in `full`, which is
  /// indexed by tensor. All ranks must leave out the same tensors.
  std::size_t complete(const Bucket& bucket, std::span<const TensorView> full);

  void wait(std::size_t number) { window_.wait(number); }
  void wait_for_all() { window_.drain(); }

 private:
  [[nodiscard]] Range own(const Bucket& bucket) const {
    return bucket.share(shard_group_.rank(), shard_group_.size());
  }
  std::size_t unpack_later(Pending transfer, std::vector<Copy> copies);

  Backend& backend_;
  BufferPool& buffers_;
  Communicator& shard_group_;
  TransferWindow window_;
};

/// Collective. Overwrites each of `tensors` on every rank with its root's; by default, rank 0's.
/// Views without data are left out.
void broadcast_tensors(Communicator& ranks, std::span<const TensorView> tensors,
                       std::span<const int> roots = {});

}  // namespace shardwise
