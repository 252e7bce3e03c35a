#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "shardwise/tensor.h"

namespace shardwise {

/// A parameter group has its settings by name, as in {{"lr", 1e-3}, {"beta2", 0.95}}. Flags are 0
/// or 1. Whatever is left out takes the rule's default.
using Hyperparameters = std::map<std::string, double, std::less<>>;

/// A parameter is one tensor of the model. The engine updates `weight` in place.
struct Parameter {
  /// A tensor in no group, such as a buffer, is only made equal to rank 0's at the start.
  static constexpr int kNoGroup = -1;

  std::string name;
  std::vector<std::int64_t> shape;
  TensorView weight;
  int group = 0;
  /// A frozen tensor costs no state until its first gradient.
  bool trainable = true;
  /// Compressed rules drop the momentum where this fp32 mask is 0, and keep it where it is 1.
  TensorView momentum_mask = {};
};

enum class Reduction : std::uint8_t {
  /// This is kOrdered, unless there are several nodes with several ranks each.
  kAuto,
  /// Raw gradients travel, and their owner adds them in micro-batch order.
  kOrdered,
  /// The transport does its own fp32 reduce-scatter.
  kNative,
};

/// This says where masters and the rule's state live.
enum class Offload : std::uint8_t {
  /// They stay with the weights.
  kNone,
  /// They are in host memory, where the CPU steps them.
  kCpu,
  /// They are in scratch files under Options::offload_dir.
  kDisk,
};

/// This says when stage 3 frees the full weights of a unit that is being trained.
enum class ReshardAfter : std::uint8_t { kForward, kBackward, kStep };

struct LossScale {
  double initial = 65536;
  bool dynamic = true;
  /// The scale doubles after this many steps without an overflow.
  std::int64_t window = 1000;
  /// The scale starts to halve after this many overflows.
  std::int64_t hysteresis = 2;
  double minimum = 1;
};

/// New fields go at the end, so that a program may list the values in order.
struct Options {
  /// Stage 0 shards nothing. Stages 1 and 2 shard the optimizer's state and the gradients' sums,
  /// but only stage 1 can hold gradients back with Engine::set_sync().
  int stage = 2;
  /// The global gradient norm is clipped to this.
  std::optional<double> clip_norm = {};
  /// By default the scale is dynamic if a weight in some group is fp16, and is otherwise off.
  std::optional<LossScale> loss_scale = {};
  Reduction reduction = Reduction::kAuto;
  /// This many ranks share one copy of the state: by default all, or one node's if compressed.
  std::optional<int> shard_group_size = {};
  /// A message has this many elements. That changes speed and memory, never the result.
  std::optional<std::int64_t> bucket_size = {};
  /// By default a rank uses as many CPU threads as its share of the node's cores.
  std::optional<int> threads = {};
  /// This many skipped steps in a row raise NonFiniteError.
  std::int64_t max_skipped_steps = 50;
  Offload offload = Offload::kNone;
  std::filesystem::path offload_dir = {};
  /// These two need the Python package, which sees when a weight is used.
  bool overlap_step = false;
  ReshardAfter reshard_after = ReshardAfter::kForward;
  /// A rule's moments have 32, 16 or 8 bits, and the masters of bf16 weights 32, 24 or 16. Fewer
  /// than 32 change the maths. They are for the built-in uncompressed rules.
  int state_bits = 32;
  int master_bits = 32;
  /// Shard groups exchange their sums at 32, 16 or 8 bits per element. Fewer change the maths.
  int exchange_bits = 32;
  /// Stage 3 keeps its weight shards here, which by default is where `offload` says. Like that
  /// stage, this needs the Python package.
  std::optional<Offload> offload_weights = {};
};

}  // namespace shardwise
