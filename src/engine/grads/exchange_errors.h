#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "engine/context/engine_context.h"
#include "engine/grads/overflow_guard.h"
#include "store/store.h"

namespace shardwise {

/// This holds what the 8-bit exchange has rounded away, which the next step's exchange sends.
///
/// An exchange may be for a read of `p.grad`, or for a step that is then skipped. So it works on a
/// *pending* copy, which has the sums' loss scale. Only a step that is taken keeps that copy.
class ExchangeErrors {
 public:
  /// A bucket's worker errors are laid out like its shard, and its server errors like its subshard.
  struct Arrays {
    TensorView worker;
    TensorView server;
  };

  ExchangeErrors(EngineContext& context, const OverflowGuard& guard);

  /// Makes the errors of buckets that have none, as zeros, if the plan has any use for them.
  void grow();
  void discard();
  [[nodiscard]] std::size_t buckets() const { return buckets_.size(); }

  /// Call this before an exchange. Tensors without pending errors start from those that were kept.
  void prepare();
  [[nodiscard]] const Arrays& pending(std::size_t bucket) const { return buckets_[bucket].pending; }

  /// Call one of these when the gradient has been used for a step, or will never be.
  void keep_pending(double clip_factor);
  void drop_pending(std::size_t tensor);
  void drop_pending() { is_pending_.clear(); }

  /// Returns the errors that were kept. See Store::open().
  Arrays open(std::size_t bucket, Access access);
  [[nodiscard]] Store& store() const { return *store_; }

  /// The pending errors take as much again.
  [[nodiscard]] std::int64_t bytes() const;

 private:
  struct Entry {
    /// These are the numbers of the kept arrays in the store.
    std::size_t worker = 0;
    std::size_t server = 0;
    Arrays pending;
  };

  /// Copies the errors of `tensors` within a bucket, times `factor`.
  void copy(std::size_t bucket, const Arrays& to, const Arrays& from,
            const std::vector<bool>& tensors, double factor);

  EngineContext& context_;
  const OverflowGuard& guard_;
  std::unique_ptr<Store> store_;
  std::vector<Entry> buckets_;
  /// This is indexed by tensor, and is empty until an exchange.
  std::vector<bool> is_pending_;
};

}  // namespace shardwise
