#pragma once

#include "compress/cuts.h"
#include "engine/update/pass_driver.h"

namespace shardwise {

/// Averages the shard groups' messages, at one bit per element each way, with error feedback.
///
/// Each worker sends the signs of its message plus its error, and one scale. Each server adds its
/// own error to the mean of what it got, and sends signs and scales back to all. What a
/// quantisation drops becomes the next error, so over a run nothing is lost.
class SignAllreduce {
 public:
  SignAllreduce(EngineContext& context, ShardedState& state, Joining joining);

  /// Collective. Replaces the message of each of the driver's tensors by the compressed mean.
  void run(const PassDriver& messages);

  /// Returns how many buckets the table had when this was made.
  [[nodiscard]] std::size_t buckets() const { return cuts_.cells.size(); }

  /// Call this when the messages start to measure something else, which the errors do not fit.
  static void forget_errors(Backend& backend, ShardedState& state);

 private:
  /// Each worker or chunk has a scale for each vector, at [index * vectors + vector].
  using Scales = std::vector<float>;

  [[nodiscard]] std::size_t at(int index, std::size_t vector) const {
    return index * cuts_.vectors.size() + vector;
  }

  /// Returns the errors of a vector's padding: every worker's, then every chunk's. Each is a single
  /// value that follows from the scales, so every rank works them all out.
  std::span<double> padding_errors(std::size_t vector);

  Scales send_signs(const PassDriver& messages, const TensorView& bits);
  std::vector<ExactSum> average(const std::vector<bool>& chosen, const TensorView& bits,
                                const Scales& scales);
  Scales server_scales(const Scales& worker_scales, const std::vector<ExactSum>& squares);
  void return_signs(const std::vector<bool>& chosen, const TensorView& bits, const Scales& scales);
  void unpack(const PassDriver& messages, const TensorView& bits, const Scales& scales);

  [[nodiscard]] Signs signs_of(const Cell& cell, int run, const TensorView& bits,
                               float scale) const {
    return {bits, run * cuts_.bits_per_server + cell.bit, scale};
  }

  /// Returns the cell's place in an array that holds only this rank's subshard.
  [[nodiscard]] TensorView served(const Cell& cell, const TensorView& subshard) const {
    return subshard.slice(cell.range.begin - me_ * subshard.size, cell.range.size);
  }

  EngineContext& context_;
  ShardedState& state_;
  int workers_;
  int me_;
  Cuts cuts_;
  /// A vector is active if any of its tensors takes part in the current run.
  std::vector<bool> active_;
};

}  // namespace shardwise
