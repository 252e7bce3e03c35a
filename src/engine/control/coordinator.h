// [Note: control exchanges]
//
// Two collectives of equal size, started in different orders, swap their data without any error.
// So before a rank starts any, all ranks exchange a ControlMessage that says what each has come
// for. One of them has its turn, and all ranks serve it: they join a reduction round with zeros,
// send their shards of a unit, or answer a read. A rank repeats the exchange until it has had its
// own turn. So ranks may differ in their backward passes, in their units, and in what they read.
//
// A step, a save and their like need all ranks. They go ahead once no rank wants anything else.
//
// If the messages are for different engines, the ranks repeat the exchange for the engine whose
// turn it is, since each must say how its own part of that engine stands.
//
// Most exchanges of a pass at stage 3 need no message. See [Note: replaying a pass].
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "engine/control/control_channel.h"
#include "engine/control/control_exchange.h"
#include "engine/control/error_state.h"

namespace shardwise {

/// Makes every control exchange, and turns an error on one rank into an error on all.
class Coordinator {
 public:
  using Activity = ControlChannel::Activity;

  /// The coordinator uses this rank's gradients to join the reduction rounds of other ranks.
  class Gradients {
   public:
    virtual ~Gradients() = default;
    virtual void before_exchange(ControlMessage& message) = 0;
    virtual void after_exchange(const ControlExchange& exchange) = 0;
    virtual void join_round(const ControlExchange& exchange) = 0;
    /// Sends the rest of a round that has begun, since the other ranks may be waiting for it.
    virtual void cut_round_short() = 0;
    virtual void send_ready_buckets(const ControlExchange& exchange) = 0;
    virtual void finish_backward() = 0;
    /// Drops all gradients since the last step, because the ranks' sums no longer match.
    virtual void abandon() = 0;
  };

  /// The coordinator uses this rank's shards of the weights to serve stage 3.
  class Weights {
   public:
    virtual ~Weights() = default;
    virtual void before_exchange(ControlMessage& message) const = 0;
    [[nodiscard]] virtual bool has_unit_in_use() const = 0;
    /// These do this rank's part of the exchange's turn, at which it has sent `mine`.
    virtual void serve_unit(const ControlExchange& exchange, const ControlMessage& mine) = 0;
    virtual void serve_edit(const ControlExchange& exchange) = 0;
  };

  /// Every rank runs this for a read by the rank `asker`. It is `wanted` where it was asked for.
  using Server = std::function<void(const Read& read, int asker, bool wanted)>;

  /// Collective. The `channel` may be null. What it sends is added to `traffic`.
  Coordinator(Communicator& world, std::shared_ptr<Communicator> dp_group,
              std::shared_ptr<ControlChannel> channel, std::shared_ptr<Traffic> traffic);
  Coordinator(const Coordinator&) = delete;
  Coordinator& operator=(const Coordinator&) = delete;
  ~Coordinator() { channel_->leave(engine_); }

  void connect(Gradients& gradients) { gradients_ = &gradients; }
  void connect(Weights& weights) { weights_ = &weights; }
  void connect(Read::Kind kind, Server server) { servers_[kind] = std::move(server); }
  ErrorState& errors() { return errors_; }

  void set(Activity activity, bool is_active) { channel_->set(engine_, activity, is_active); }
  /// Returns whether any engine of the channel is.
  [[nodiscard]] bool is_in(Activity activity) const {
    return !channel_->members_in(activity).empty();
  }

  /// Collective. Serves the other ranks until `message` has had its turn, and returns that
  /// exchange.
  ControlExchange wait_for_turn(ControlMessage message);

  /// This is wait_for_turn(), but may leave the wait to the next call if the unit is in memory.
  void ask_for_unit(ControlMessage message);

  /// This is wait_for_turn() for a round, which this rank must then send.
  ControlExchange ask_for_round(bool is_last);

  /// Waits until the other ranks have served `read`. Returns whether all were reading too.
  bool ask(const Read& read);

  /// These return once no rank needs this one for its pass any more. Without that, this rank could
  /// enter a collective of the user's, and wait there for a rank that waits for it here. No
  /// exchange is needed after a round that was every rank's last.
  ControlExchange end_backward(bool unsynced, const std::optional<ControlExchange>& last_round);
  void end_pass(bool expects_backward);

  /// Every collective call starts here. It throws on all ranks if any has an `error` or a deferred
  /// one, or if they have come for different calls.
  ControlExchange rendezvous(ControlMessage message, std::string error = "");

  /// Returns whether some rank came to the last rendezvous with full weights.
  [[nodiscard]] bool had_full_weights() const { return had_full_weights_; }

  /// Throws InvalidInput on all ranks unless those of each pipeline stage give the same lines.
  void require_agreement_by_pp_stage(const std::vector<std::string>& signature);

  /// Throws Error on all ranks, as a failure that a load can end, if `failure` is set on any.
  void fail_if_any(const std::string& failure) { fail_if_any(world_, failure); }

  /// This is fail_if_any() for work that may be serving a turn, in a replay or in another engine's
  /// call. It reaches this pipeline stage only.
  void fail_anywhere_if_any(const std::string& failure);

 private:
  void fail_if_any(Communicator& ranks, const std::string& failure);

  /// Adds how this rank's weights and gradients stand.
  void complete(ControlMessage& message);
  std::function<ControlExchange()> start_exchange(const ControlMessage& message);
  ControlExchange exchange(ControlMessage& message);
  /// Finishes what must come before the next exchange.
  void catch_up(ControlMessage& message);

  /// These do this rank's part of an exchange, and return whether `mine` has had its turn.
  bool take_turn(ControlExchange& all, ControlMessage& mine);
  bool replay_turn(const ControlExchange& recorded, ControlMessage& mine);
  bool serve(const ControlExchange& exchange, const ControlMessage& mine);
  bool serve_unit(const ControlExchange& exchange, const ControlMessage& mine);
  void serve_engine(std::uint32_t engine, bool in_pass);
  [[nodiscard]] bool is_pipelined() const { return world_.size() > dp_group_->size(); }

  Communicator& world_;
  std::shared_ptr<Communicator> dp_group_;
  std::shared_ptr<ControlChannel> channel_;
  std::shared_ptr<Traffic> traffic_;
  std::uint32_t engine_;
  Gradients* gradients_ = nullptr;
  Weights* weights_ = nullptr;
  std::map<Read::Kind, Server> servers_;
  ErrorState errors_;
  bool had_full_weights_ = false;
};

}  // namespace shardwise
