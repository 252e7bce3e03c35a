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

/// Where the weights are, where the state is, and so what runs the kernels.
struct Placement {
  Device device = Device::kCpu;
  /// Which of the GPUs.
  int gpu = 0;
  int threads = 1;
  Offload offload = Offload::kNone;
  std::filesystem::path offload_dir = {};
  /// How files in that folder are read and written, for people.
  std::string disk_access = {};

  /// Throws InvalidInput for options that cannot be honoured.
  static Placement resolve(const Options& options, std::span<const Parameter> parameters,
                           const Nodes& nodes);

  /// For a step of one tensor, without offload.
  static Placement beside(const TensorView& weight, int threads);

  /// Whether the view is in the memory that the weights are in.
  [[nodiscard]] bool holds(const TensorView& view) const;

  /// All that must be equal on every rank, as a line for require_agreement().
  [[nodiscard]] std::string signature() const;

  /// Empty without offload.
  [[nodiscard]] std::string describe_offload() const;

  [[nodiscard]] std::unique_ptr<Backend> make_backend() const;
  [[nodiscard]] std::unique_ptr<Store> make_store(Backend& backend) const;
};

}  // namespace shardwise
