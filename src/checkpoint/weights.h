#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "checkpoint/checkpoint.h"
#include "checkpoint/part_writer.h"
#include "checkpoint/ranks.h"

namespace shardwise::checkpoint {

/// Moves the model's tensors to and from files. Nothing else in a checkpoint depends on where
/// weights live, or on which rank has which.
class Weights {
 public:
  struct Weight {
    FrontendArray array;
    /// This is its index in the engine, if it is in a parameter group or is sharded.
    std::optional<std::size_t> tensor;
    int group = Parameter::kNoGroup;
    /// The holder at this position writes it in full. If unset, each rank of the first shard group
    /// writes its pieces.
    std::optional<int> writer = 0;
    /// It is a tied weight that an earlier pipeline stage saves.
    bool is_copy = false;
    /// With this, the array is this rank's slice.
    const SplitTensor* split = nullptr;
  };

  Weights(EngineContext& context, const Model& model);

  [[nodiscard]] std::span<const Weight> all() const { return weights_; }

  void add_to(PartWriter& writer, const Ranks& ranks) const;

  void verify(Reader& reader) const;
  void read(Reader& reader) const;

 private:
  void assign_writers();
  [[nodiscard]] const DeviceMesh& mesh_of(const Weight& weight) const;
  [[nodiscard]] bool writes(const Weight& weight) const;
  [[nodiscard]] bool is_sharded(const Weight& weight) const;
  /// Returns whether each of the engine's tensors is sharded, and is among these weights.
  [[nodiscard]] std::vector<bool> sharded_tensors() const;
  void require_lost_weights_saved() const;

  EngineContext& context_;
  std::vector<Weight> weights_;
};

/// Throws InvalidInput, with its name, unless checkpoints have its dtype and its memory fits.
const ElementType& checked_type(const FrontendArray& array);

}  // namespace shardwise::checkpoint
