#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "engine/context/host_message.h"

namespace shardwise {

/// Returns the copies from `flat`, which holds just `range` of a bucket, to the full tensors.
std::vector<Copy> unpacking(const Bucket& bucket, Range range, const TensorView& flat,
                            const FullTensorOf& full);

/// All-gathers buckets within a shard group. Starting one is collective.
class BucketAllGather {
 public:
  /// A message is a bucket on its way from shards to full tensors.
  struct Message {
    Bucket bucket;
    TensorView buffer;
    Pending transfer;
  };

  BucketAllGather(Backend& backend, BufferPool& buffers, Communicator& shard_group)
      : backend_(backend), buffers_(buffers), shard_group_(shard_group) {}

  /// A message is packed from a flat shard, so the full tensors need no memory yet.
  [[nodiscard]] Message pack(const Bucket& bucket, const TensorView& shard) const;
  void start(Message& message) const;

  /// The full tensors are filled once the result has been waited for.
  [[nodiscard]] Pending receive(Message message, const FullTensorOf& full) const;

  /// Does start() and receive() in one, where this rank's shard is already in `full`, which is
  /// indexed by tensor. All ranks must leave out the same tensors. The result is null if nothing
  /// has to travel. Until its wait it holds a buffer on a GPU, and next to no memory on the host.
  [[nodiscard]] Pending complete(const Bucket& bucket, std::span<const TensorView> full) const;

 private:
  [[nodiscard]] Range own(const Bucket& bucket) const {
    return bucket.share(shard_group_.rank(), shard_group_.size());
  }
  [[nodiscard]] Pending complete_in_place(const Bucket& bucket, DType dtype,
                                          const FullTensorOf& full) const;
  [[nodiscard]] Pending complete_in_buffer(const Bucket& bucket, DType dtype,
                                           const FullTensorOf& full) const;
  [[nodiscard]] Pending unpack_later(Pending transfer, std::vector<Copy> copies) const;

  Backend& backend_;
  BufferPool& buffers_;
  Communicator& shard_group_;
};

}  // namespace shardwise
