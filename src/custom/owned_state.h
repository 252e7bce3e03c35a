#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

#include "engine/state/optimizer_state.h"
#include "util/lists.h"

namespace shardwise {

/// This records which rank owns each full tensor, and holds this rank's masters. A 16-bit tensor
/// has one, and so does a sharded one, which exists in full nowhere else. Every shard group has an
/// owner for each tensor, at the same position.
class OwnedState final : public OptimizerState {
 public:
  /// If `replicated`, every rank owns everything.
  OwnedState(EngineContext& context, std::size_t optimizer, bool replicated);

  /// Finds owners for the tensors that were placed since the last call.
  void grow() override;

  [[nodiscard]] bool owns(std::size_t tensor) const;

  /// Returns each owner's rank in its shard group. The first shard group's copy is the one used.
  [[nodiscard]] std::span<const int> owners() const { return owners_; }
  [[nodiscard]] const std::vector<bool>& has_owner() const { return has_owner_; }

  /// Returns whether the masters were written from outside since the last call.
  bool take_was_written() { return std::exchange(was_written_, false); }

  /// Returns the masters by tensor, with an empty view where this rank has none.
  std::vector<TensorView>& masters() { return masters_; }

  [[nodiscard]] std::vector<std::string_view> array_names() const override { return {kMasterName}; }
  [[nodiscard]] std::vector<std::string_view> arrays_of(std::size_t tensor) const override;
  void require(std::size_t /*tensor*/, std::string_view /*array*/) override {}
  [[nodiscard]] std::vector<Segment> held(std::string_view array) const override;
  [[nodiscard]] bool is_first_copy(std::string_view array) const override;
  [[nodiscard]] bool is_replicated() const override { return loads_.size() == 1; }
  [[nodiscard]] bool is_elsewhere(std::size_t tensor) const override;
  [[nodiscard]] Cut cut_of(std::string_view /*array*/) const override { return Cut::kFullTensors; }
  void visit(Access access, const StateVisitor& visitor) override;
  void gather(std::size_t tensor, std::string_view array, const TensorView& full) override;
  [[nodiscard]] std::vector<StatePiece> pieces() const override;
  [[nodiscard]] std::int64_t bytes() const override {
    return sum_over(masters_, &TensorView::bytes);
  }

 private:
  const DeviceMesh& mesh_;
  const TensorTable& table_;
  Backend& backend_;
  Communicator& shard_group_;
  std::size_t optimizer_;
  bool replicated_;
  bool was_written_ = false;
  std::vector<std::int64_t> loads_;
  std::vector<bool> has_owner_;
  std::vector<int> owners_;
  std::vector<TensorView> masters_;
};

}  // namespace shardwise
