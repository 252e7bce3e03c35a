#pragma once

#include <filesystem>
#include <memory>
#include <span>
#include <string>

#include "backend/backend.h"
#include "comm/nodes.h"
#include "shardwise/options.h"
#include "store/store.h"

namespace shardwise {

/// This says where the weights and the state are, and so what runs the kernels.
struct Placement {
  Device device = Device::kCpu;
  /// This is the CUDA device's index.
  int gpu = 0;
  int threads = 1;
  Offload offload = Offload::kNone;
  /// This is where stage 3 keeps its weight shards. Below that stage it is kNone.
  Offload weights = Offload::kNone;
  /// A model that is not trained has no state to place.
  bool has_state = true;
  std::filesystem::path offload_dir = {};
  /// This tells the user how files in that folder are read and written.
  std::string disk_access = {};

  /// Throws InvalidInput for options that cannot be honoured.
  static Placement resolve(const Options& options, std::span<const Parameter> parameters,
                           const Nodes& nodes);

  /// Returns the placement for a step on `weight`'s device, without offload.
  static Placement beside(const TensorView& weight, int threads);

  /// Returns whether the view is in the memory that the weights are in.
  [[nodiscard]] bool holds(const TensorView& view) const;

  [[nodiscard]] bool uses_disk() const {
    return offload == Offload::kDisk || weights == Offload::kDisk;
  }

  /// Returns all that must be equal on every rank, as a line for require_agreement().
  [[nodiscard]] std::string signature() const;

  /// The text is empty without offload.
  [[nodiscard]] std::string describe_offload() const;

  [[nodiscard]] std::unique_ptr<Backend> make_backend() const;
  [[nodiscard]] std::unique_ptr<Store> make_store(Backend& backend) const;
  [[nodiscard]] std::unique_ptr<Store> make_weight_store(Backend& backend) const;
};

}  // namespace shardwise
