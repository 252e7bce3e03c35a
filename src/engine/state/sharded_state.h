#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "backend/compact/decoded_array.h"
#include "engine/grads/reducer.h"
#include "engine/state/optimizer_state.h"
#include "store/store.h"

namespace shardwise {

/// This holds a built-in rule's state for this rank's shards. An array is made on first need.
class ShardedState : public OptimizerState {
 public:
  /// A bucket's arrays are laid out like its shard. Those that do not exist have no data, and
  /// compact ones are bytes.
  struct Arrays {
    TensorView master;
    std::array<TensorView, kMaxState> state;
    /// spans() opens the weights for this. Without it, the spans' weights have no data.
    std::optional<Access> weights;
  };

  /// Buckets are numbered in the order of the backward pass.
  enum class Order : std::uint8_t { kBackward, kForward };

  ShardedState(EngineContext& context, std::vector<StateSpec> specs);

  /// From now on the tensor, which must be placed, has these arrays, and its master if any.
  void require_all(std::size_t tensor, StateMask arrays);

  /// Calls `work` for each bucket, while the store fetches the arrays that `use` touches in the
  /// next. A failure of the store does not end this; it shows in failure(), and leaves no spans().
  /// Work that runs no rule needs the weights only for compact masters.
  void for_each_bucket(const StateUse& use, const std::function<void(std::size_t)>& work,
                       Access writing = Access::kUpdate, Order order = Order::kBackward,
                       bool runs_rule = true);

  /// Returns the bucket's arrays that `use` touches.
  Arrays open(std::size_t bucket, const StateUse& use, Access writing = Access::kUpdate);

  /// Returns the bucket's spans of `chosen` tensors, with no rule yet. `arrays` must outlive them.
  [[nodiscard]] std::vector<UpdateSpan> spans(std::size_t bucket, const Arrays& arrays,
                                              const Reducer* gradients,
                                              const std::vector<bool>& chosen);

  /// Collective. See Updater.
  void gather_masters(const std::vector<TensorView>& full);

  [[nodiscard]] std::vector<std::string_view> array_names() const override;
  [[nodiscard]] std::vector<std::string_view> arrays_of(std::size_t tensor) const override;
  void require(std::size_t tensor, std::string_view array) override;
  [[nodiscard]] std::vector<Segment> held(std::string_view array) const override {
    return held_segments(context_.table, cut_of(array));
  }
  [[nodiscard]] bool is_first_copy(std::size_t tensor, std::string_view array) const override;
  [[nodiscard]] bool is_replicated() const override;
  [[nodiscard]] Cut cut_of(std::string_view array) const override;
  void visit(Access access, const StateVisitor& visitor) override;
  void gather(std::size_t tensor, std::string_view array, const TensorView& full) override;
  [[nodiscard]] std::vector<StatePiece> pieces() const override;
  void reserve() override;
  void discard() override;
  [[nodiscard]] std::string failure() const override;
  [[nodiscard]] std::int64_t bytes() const override { return bytes_; }

 protected:
  /// Returns whether the replicas divide this array, so that each has just its subshard.
  [[nodiscard]] virtual bool is_divided(std::string_view /*array*/) const { return false; }

  /// Returns the arrays that tensors do not have yet, but will come to need.
  [[nodiscard]] virtual StateMask needed_later() const { return {}; }

 private:
  [[nodiscard]] Encoding master_encoding(std::size_t bucket) const;
  [[nodiscard]] bool has_master(std::size_t tensor) const;

  /// Calls `work` with the arrays as fp32, and keeps what it has written to them.
  void decoded(std::size_t bucket, const StateUse& use, Access access,
               const std::function<void(const Arrays&)>& work);

  /// Returns whether this rank's shard of the bucket has any of this optimizer's tensors.
  [[nodiscard]] bool updates(std::size_t bucket) const;

  void prefetch(std::size_t bucket, const StateUse& use);
  [[nodiscard]] Range range_of(std::size_t bucket, std::string_view array) const;
  [[nodiscard]] std::vector<StatePiece> pieces_in(std::size_t bucket, const Arrays& arrays) const;

  /// These are the arrays' numbers in the store.
  struct BucketEntry {
    std::optional<std::size_t> master;
    std::array<std::optional<std::size_t>, kMaxState> state;
  };

  EngineContext& context_;
  std::vector<StateSpec> specs_;
  std::unique_ptr<Store> store_;
  /// This is indexed by tensor, and an entry is empty until the first require().
  std::vector<std::optional<StateMask>> tensors_;
  std::vector<BucketEntry> buckets_;
  std::int64_t bytes_ = 0;
};

}  // namespace shardwise
