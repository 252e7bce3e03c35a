#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "engine/grads/reducer.h"
#include "engine/context/control_exchange.h"

namespace shardwise {

/// The collect phase: turns gradients, which come in any order or not at all, into rounds.
///
/// A round sends every bucket once, in one fixed order, each as soon as it is complete. It ends
/// with the backward pass, or when a tensor gets a second gradient; what is missing then counts as
/// zeros. So one backward pass can take more rounds on one rank than on another, and every rank
/// stays in the pass until all have sent their last.
///
/// At stage 3 gathers come between the buckets, and all ranks must interleave the two alike. There
/// a bucket leaves only at a roll call that shows it complete on every rank.
class GradBucketer {
 public:
  GradBucketer(EngineContext& context, Reducer& reducer) : context_(context), reducer_(reducer) {}

  /// Call when the table has new tensors.
  void grow();

  /// For `given`, see Reducer.
  void add(std::size_t tensor, TensorView gradient, bool exclusive);

  /// The tensor counts as having a gradient, even if none arrives.
  void add_zero(std::size_t tensor);

  /// The backward pass under way will not reach this tensor, so its buckets need not wait for it.
  /// If a gradient comes after all, it starts a new round.
  void mark_unused(std::size_t tensor) { unused_.push_back(tensor); }

  /// Asks for a place in the layout, which all ranks make at the next round.
  void unfreeze(std::size_t tensor);

  /// Collective among the ranks that are in a backward pass.
  void finish_backward();
  void set_sync(bool sync) { sync_ = sync; }

  /// Sends all that is still held here, local sums too.
  void flush();

  /// Collective. Takes part in other ranks' rounds and gathers until all have come to some call.
  ControlExchange rendezvous(ControlMessage message);

  /// Collective. Returns once all ranks that still run the model are at the header's unit. They
  /// must then gather what the roll asks for, and call send_agreed_buckets().
  ControlExchange reach(ControlMessage message);
  void send_agreed_buckets(const ControlExchange& exchange);

  /// These edit what has been gathered. Other ranks hold most of each sum, so they must do the same
  /// between the same rounds, which their headers show.
  void rescale(std::size_t tensor, float factor);
  void discard(std::size_t tensor);
  void discard_all();

  /// The sums were written without a round, and the edits above must reach them all the same.
  void note_sums_written() { ++rounds_; }

  /// Starts afresh, after a step.
  void reset();

  /// Bad input is kept until the step, where every rank can learn of it.
  void report_error(const std::string& error_text);
  [[nodiscard]] const std::string& error_text() const { return fault_; }

  /// The tensors that got a gradient on this rank.
  [[nodiscard]] const std::vector<bool>& present() const { return present_; }

  [[nodiscard]] std::int64_t local_bytes() const;

 private:
  struct LocalSum {
    TensorView values;
    bool in_use = false;
  };

  [[nodiscard]] bool accepts(std::size_t tensor, const TensorView& gradient);
  void add_locally(std::size_t tensor, const TensorView& gradient);
  void hold(std::size_t tensor, TensorView gradient, bool exclusive = false);
  [[nodiscard]] bool has_local_sums() const;

  [[nodiscard]] bool is_paced() const { return context_.plan.stage == 3; }
  [[nodiscard]] std::size_t ready_buckets();

  ControlExchange call_roll(ControlMessage message);
  /// Joins the rounds that other ranks start, until a roll call shows none.
  ControlExchange call_roll_past_rounds(ControlMessage message);
  /// As that, but also serves their gathers, until a roll call shows neither.
  ControlExchange call_roll_past_passes(ControlMessage message);
  void require_one_unit(const ControlExchange& exchange);
  void serve_gathers(const ControlExchange& exchange);
  void open_round(std::optional<std::size_t> first);
  void count_round(const ControlExchange& exchange);
  void send_buckets_before(std::size_t end);
  void finish_round();
  void close_round();
  void forget_round();

  EngineContext& context_;
  Reducer& reducer_;
  bool sync_ = true;

  // By tensor.
  std::vector<bool> present_;
  std::vector<bool> unfrozen_;
  std::vector<float> factors_;  ///< Not yet applied to the reducer's sums.
  std::vector<LocalSum> local_;
  /// These spare each roll call a walk over all tensors.
  bool has_unfrozen_ = false;
  bool has_factors_ = false;

  // Since the last step.
  std::int64_t rounds_ = 0;
  std::uint64_t edits_ = 0;
  std::string fault_;

  /// The backward pass under way has begun a round.
  bool in_backward_ = false;

  // The round under way.
  bool open_ = false;
  bool wide_ = false;
  std::size_t next_bucket_ = 0;
  std::vector<std::size_t> unused_;
  std::vector<bool> arrived_;
  std::vector<TensorView> held_;
  std::vector<bool> exclusive_;
  /// The first segment whose gradient has not arrived.
  std::size_t waiting_bucket_ = 0;
  std::size_t waiting_segment_ = 0;
};

}  // namespace shardwise
