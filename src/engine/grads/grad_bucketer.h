#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "engine/grads/reducer.h"

namespace shardwise {

/// Turns gradients, which come in any order or not at all, into reduction rounds.
///
/// A round sends every bucket once, in one fixed order, each as soon as it is complete. It ends
/// with the backward pass, or when a tensor gets a second gradient; what is missing then counts as
/// zeros. So one backward pass can take more rounds on one rank than on another, and every rank
/// stays in the pass until all have sent their last. See [Note: control exchanges].
///
/// At stage 3 all-gathers come between the buckets, and all ranks must interleave the two alike.
/// There a round is announced at its end, and before that a bucket leaves only at an exchange that
/// shows it complete on every rank. At other stages a round is announced at its start, and no
/// exchange may come before its end. If another engine's do, rounds are announced at their end too.
///
/// So are they in a model with experts. Between two of its all-to-alls a rank may skip its experts,
/// so it would wait for a bucket at another point than its peers. There buckets leave at exchanges
/// that some of the other gradients start, which all ranks reach alike.
class GradBucketer final : private Coordinator::Gradients {
 public:
  GradBucketer(EngineContext& context, ExchangeErrors& exchange_errors);
  GradBucketer(const GradBucketer&) = delete;

  /// Call one of these when the table has new tensors. Only grow() allocates their sums.
  void grow();
  void follow_table();

  void add(std::size_t tensor, Gradient gradient);

  /// This is add() for a gradient that another rank sends. See [Note: split tensors].
  void add_duplicate(std::size_t tensor);

  /// The tensor counts as having a gradient, even if none arrives.
  void add_zero(std::size_t tensor);

  /// The backward pass under way will not reach this tensor, so its buckets need not wait for it.
  /// If a gradient comes after all, it starts a new round.
  void mark_unused(std::size_t tensor) { unused_.push_back(tensor); }

  /// Ranks that share the model's own collectives may differ in whether this gets a gradient.
  void mark_as_expert(std::size_t tensor);

  /// Asks for the tensor to get buckets, which all ranks add at the next round.
  void unfreeze(std::size_t tensor);

  /// This is collective among the ranks that are in a backward pass.
  void finish_backward() override;
  void set_sync(bool sync) { sync_ = sync; }

  /// Sends all that is still held here, local sums too.
  void flush();

  /// These edit the sums. Other ranks hold most of each sum, so they must do the same between the
  /// same rounds. With `keep_zeros`, the tensors that had a gradient get one of zero, and so decay.
  void rescale(std::size_t tensor, float factor);
  void zero(std::size_t tensor);
  void discard(std::size_t tensor);
  void discard_all(bool keep_zeros);
  GradEdits& edits() { return edits_; }

  /// Collective. Applies the edits so far to the sums, or drops the sums if they no longer count.
  void commit();

  /// Call this after commit() if the sums were written without a round.
  void note_sums_written();

  /// Collective, once the ranks have compared their edits. Returns whether the sums overflowed
  /// before an edit hid that.
  [[nodiscard]] bool had_overflow() const;
  [[nodiscard]] bool is_unsynced() const { return is_unsynced_; }

  /// Returns whether the sums count. If not, they may still be those of the last step.
  [[nodiscard]] bool has_sums() const { return has_sums_; }
  [[nodiscard]] bool has_gradients() const { return has_sums_ || open_ || has_local_sums(); }

  /// While the last step's sums are still there, returns what turns them into its gradient.
  [[nodiscard]] std::optional<double> last_step_scale() const { return last_step_scale_; }

  /// Starts afresh, after a step that has `consumed` the gradients of these tensors. In torch they
  /// would still be there, so zeroing brings them back, unless they were cleared first.
  void reset(std::vector<bool> consumed, std::optional<double> scale = std::nullopt);
  void forget_consumed(const std::vector<std::size_t>& tensors);
  [[nodiscard]] const std::vector<bool>& consumed() const { return consumed_; }

  /// Returns the tensors that got a gradient on this rank.
  [[nodiscard]] const std::vector<bool>& present() const { return present_; }

  /// Returns the tensors that have a gradient on some rank, or all if that is not known yet.
  [[nodiscard]] std::vector<bool> maybe_present() const;

  /// This changes with every new gradient.
  [[nodiscard]] std::int64_t version() const { return version_; }

  Reducer& sums() { return reducer_; }
  ErrorState& errors() { return context_.coordinator.errors(); }
  [[nodiscard]] std::int64_t bytes() const;

 private:
  struct LocalSum {
    TensorView values;
    bool in_use = false;
  };

  [[nodiscard]] std::string mismatch(std::size_t tensor, const TensorView& gradient) const;
  void accept(std::size_t tensor, Gradient gradient);
  void add_locally(std::size_t tensor, const TensorView& gradient);
  void hold(std::size_t tensor, Gradient gradient);
  [[nodiscard]] bool has_local_sums() const;
  [[nodiscard]] bool is_too_late(std::size_t tensor) const;
  [[nodiscard]] bool has_left(std::size_t tensor) const;
  [[nodiscard]] std::size_t ready_buckets();

  void before_exchange(ControlMessage& message) override;
  void after_exchange(const ControlExchange& exchange) override;
  void join_round(const ControlExchange& exchange) override;
  void cut_round_short() override;
  void send_ready_buckets(const ControlExchange& exchange) override;
  void abandon() override;

  [[nodiscard]] bool starts_exchange(std::size_t tensor) const;
  void send_buckets_before(std::size_t end);
  void hold_local_sum(std::size_t tensor);
  void open_round(std::optional<std::size_t> first);
  ControlExchange announce_round(bool is_last);
  void count_round(const ControlExchange& exchange);
  /// Returns the exchange that announced the round, if that comes at its end.
  std::optional<ControlExchange> finish_round(bool is_last = false);
  void forget_round();
  void share_presence(const ControlExchange& exchange);
  void note_overflow();
  void clear();
  [[nodiscard]] std::uint64_t digest_of_edits() const;

  EngineContext& context_;
  Reducer reducer_;
  bool sync_ = true;
  bool announces_at_end_ = context_.plan.stage == 3;
  std::int64_t version_ = 0;

  // These are indexed by tensor.
  std::vector<bool> present_;
  std::vector<bool> consumed_;
  std::vector<bool> unfrozen_;
  std::vector<bool> experts_;
  GradEdits edits_;
  std::vector<LocalSum> local_;
  /// This spares each exchange a walk over all tensors.
  bool has_unfrozen_ = false;
  bool has_experts_ = false;

  // These count from the last step.
  std::int64_t rounds_ = 0;
  /// This is a digest of the edits that were committed, and of the discarding of all gradients.
  std::uint64_t history_ = 0;
  bool has_sums_ = false;
  /// This is about this rank's part, and is empty until an edit could have hidden an overflow.
  std::optional<bool> hidden_overflow_;
  bool is_presence_shared_ = true;
  bool is_unsynced_ = false;
  std::optional<double> last_step_scale_;
  /// At the latest exchange, some rank had a clamp to commit.
  bool some_rank_clamps_ = false;

  /// The backward pass under way has begun a round, and an exchange has cut one short.
  bool in_backward_ = false;
  bool was_cut_short_ = false;

  // These describe the open round.
  bool open_ = false;
  bool holds_local_sum_ = false;
  bool sends_fp32_ = false;
  std::size_t next_bucket_ = 0;
  std::vector<std::size_t> unused_;
  std::vector<bool> arrived_;
  std::vector<Gradient> held_;
  /// These point to the first segment whose gradient has not arrived.
  std::size_t waiting_bucket_ = 0;
  std::size_t waiting_segment_ = 0;
};

}  // namespace shardwise
