// [Note: control exchanges]
//
// Two collectives of equal size, started in different orders, swap their data without any error.
// So before a rank starts any, all ranks exchange a ControlMessage that says what each has come
// for. Ranks may differ in how many backward passes they run. One that is ahead therefore stays in
// the exchange: it joins the others' reduction rounds with zeros and serves their stage-3
// all-gathers, until all have come to a call of their own. Those calls must then be the same.
//
// A read is the one call that a rank may make alone. The others serve it at whichever exchange they
// come to next, and then repeat that exchange.
#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include "engine/context/control_exchange.h"
#include "engine/context/error_state.h"
#include "engine/context/weight_shards.h"

namespace shardwise {

/// Makes every control exchange, and turns an error on one rank into an error on all.
/// All of its methods are collective.
class Coordinator {
 public:
  /// The coordinator uses this rank's gradients to join the reduction rounds of other ranks.
  class Gradients {
   public:
    virtual ~Gradients() = default;
    virtual void before_exchange(ControlMessage& message) = 0;
    virtual void after_exchange(const ControlExchange& exchange) = 0;
    virtual void join_round(const ControlExchange& exchange) = 0;
    virtual void send_buckets_before(std::size_t end) = 0;
    virtual void finish_backward() = 0;
    /// Drops all gradients since the last step, because the ranks' sums no longer match.
    virtual void abandon() = 0;
  };

  /// Every rank runs this for a read by the rank `asker`. It is `wanted` where it was asked for.
  using Server = std::function<void(const Read& read, int asker, bool wanted)>;

  Coordinator(Communicator& world, Communicator& dp_group, WeightShards& shards)
      : world_(world), dp_group_(dp_group), shards_(shards) {}

  void connect(Gradients& gradients) { gradients_ = &gradients; }
  void connect(Read::Kind kind, Server server) { servers_[kind] = std::move(server); }
  ErrorState& errors() { return errors_; }

  /// Makes an exchange among the data-parallel ranks, after serving their reads.
  ControlExchange exchange(ControlMessage message);

  /// Returns once the other ranks have served `read`.
  void ask(const Read& read);

  /// Returns once no rank needs this one for its backward pass any more.
  ControlExchange end_backward(bool unsynced);

  /// Returns once all ranks that still run the model are at the message's unit. They must then
  /// all-gather what the exchange asks for, and call send_agreed_buckets().
  ControlExchange reach_unit(const ControlMessage& message);
  void send_agreed_buckets(const ControlExchange& exchange);

  /// Every collective call starts here. It throws on all ranks if any has an `error` or a deferred
  /// one, or if they have come for different calls.
  ControlExchange rendezvous(ControlMessage message, std::string error = "");

  /// Throws InvalidInput on all ranks unless those of each pipeline stage give the same lines.
  void require_agreement_by_pp_stage(const std::vector<std::string>& signature);

  /// Throws Error on all ranks, as a failure that a load can end, if `failure` is set on any.
  void fail_if_any(const std::string& failure);

 private:
  ControlExchange exchange_once(ControlMessage& message);
  /// Returns once no rank needs a reduction round or an all-gather any more.
  ControlExchange wait_for_passes(const ControlMessage& message);
  ControlExchange wait_for_rounds(const ControlMessage& message);
  void require_one_unit(const ControlExchange& exchange);
  [[nodiscard]] bool is_pipelined() const { return world_.size() > dp_group_.size(); }

  Communicator& world_;
  Communicator& dp_group_;
  WeightShards& shards_;
  Gradients* gradients_ = nullptr;
  std::map<Read::Kind, Server> servers_;
  ErrorState errors_;
};

}  // namespace shardwise
