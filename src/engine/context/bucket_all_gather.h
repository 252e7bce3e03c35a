#pragma once

#include <cstddef>
#include <vector>

#include "engine/context/engine_context.h"

namespace shardwise {

/// The publish phase: makes tensors whole on every rank of a shard group, each of which has the
/// right values in its own shards. Buckets travel while later ones are still being computed.
class BucketAllGather {
 public:
  /// `tensors` is by tensor index. All ranks leave out the same ones, by views without data.
  BucketAllGather(EngineContext& context, std::vector<TensorView> tensors)
      : context_(context), tensors_(std::move(tensors)) {}

  /// Collective.
  void publish(std::size_t bucket);
  void finish() { window_.drain(); }

  /// Every bucket, to the end.
  void publish_all();

 private:
  EngineContext& context_;
  std::vector<TensorView> tensors_;
  TransferWindow window_;
};

/// Collective. Overwrites each of `tensors` on every rank with its root's; by default, rank 0's.
/// Views without data are left out.
void broadcast_tensors(Communicator& ranks, std::span<const TensorView> tensors,
                       std::span<const int> roots = {});

}  // namespace shardwise
