#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "engine/state/optimizer_state.h"
#include "layout/owners.h"
#include "store/mapped_store.h"
#include "util/lists.h"

namespace shardwise {

/// This records which rank owns each full tensor, and holds this rank's masters. A 16-bit tensor
/// has one, and so does a sharded or split one, which exists in full nowhere else. Every shard
/// group has an owner for each tensor, at the same position.
class OwnedState final : public OptimizerState {
 public:
  /// This has the cost of a tensor by its group's number in the optimizer, and by its shape.
  using Costs = std::map<std::pair<std::size_t, Shape>, TensorCost>;

  /// This has the owner of each tensor that is not where its shape and size would put it, by name.
  using Moves = std::map<std::string, int>;

  /// This is all that move_owners() changes.
  struct Assignment {
    std::vector<int> owners;
    std::vector<TensorView> masters;
  };

  /// If `replicated`, every rank owns everything. On disk, `least_resident` is the store's limit.
  OwnedState(EngineContext& context, std::size_t optimizer, bool replicated,
             std::int64_t least_resident);

  /// Finds owners for the tensors that were placed since the last call, by shape and size.
  void grow() override;

  /// Collective. This is the first grow(), and then evens out the owners' work by the first rank's
  /// `costs`, so that the ranks agree even if they measured differently.
  void start(const Costs& costs);

  /// A rank's saved state fits the owners that it was saved under, so these travel with it. Owners
  /// that change lose their masters. The result is for undo(), in case the state does not load.
  [[nodiscard]] Moves moves() const;
  Assignment move_owners(const Moves& moves);
  void undo(Assignment before);

  /// Returns a line that differs between ranks which disagree about the owners.
  [[nodiscard]] std::string owners_signature() const;
  [[nodiscard]] std::string describe_owners() const;

  /// With offload to disk this holds the masters, and the frontend adds the optimizer's own state.
  [[nodiscard]] const std::shared_ptr<MappedStore>& store() const { return store_; }

  /// Returns a master that is about to be accessed. It is empty where this rank has none.
  /// From the disk, the master of the `next` tensor is read ahead.
  const TensorView& open(std::size_t tensor, std::optional<std::size_t> next = std::nullopt);

  /// These spare a master on disk the pass that follows its weight, if that is as the last step
  /// left it. The second answers once for each call of the first.
  void note_rounded(std::size_t tensor);
  bool take_is_unedited(std::size_t tensor);

  [[nodiscard]] bool owns(std::size_t tensor) const { return is_owner(mesh_.dp_rank(), tensor); }
  [[nodiscard]] bool is_owner(int rank, std::size_t tensor) const;

  /// Returns whether this rank is among those whose results count.
  [[nodiscard]] bool is_first_owner() const { return mesh_.dp_rank() < std::ssize(loads_); }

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
  [[nodiscard]] bool is_first_copy(std::size_t /*tensor*/,
                                   std::string_view /*array*/) const override {
    return is_first_owner();
  }
  [[nodiscard]] bool joins_slices(std::size_t /*tensor*/) const override { return true; }
  [[nodiscard]] bool is_replicated() const override { return loads_.size() == 1; }
  [[nodiscard]] bool is_elsewhere(std::size_t tensor) const override;
  [[nodiscard]] Cut cut_of(std::string_view /*array*/) const override { return Cut::kFullTensors; }
  void visit(Access access, const StateVisitor& visitor) override;
  void gather(std::size_t tensor, std::string_view array, const TensorView& full) override;
  [[nodiscard]] std::vector<StatePiece> pieces() const override;
  [[nodiscard]] std::int64_t bytes() const override {
    return sum_over(masters_, &TensorView::bytes);
  }
  void reserve() override;
  void evict() override;
  [[nodiscard]] std::string failure() const override { return store_ ? store_->failure() : ""; }

 private:
  void assign_fresh();
  void allocate_masters();
  [[nodiscard]] bool needs_master(std::size_t tensor) const;
  [[nodiscard]] bool belongs_on_disk(std::size_t tensor) const;

  const DeviceMesh& mesh_;
  const TensorTable& table_;
  Backend& backend_;
  Communicator& shard_group_;
  Communicator& dp_group_;
  std::size_t optimizer_;
  bool replicated_;
  bool was_written_ = false;
  std::vector<std::int64_t> loads_;
  std::vector<bool> has_owner_;
  std::vector<int> owners_;
  /// These are the owners by shape and size alone.
  std::vector<int> dealt_;
  /// These are indexed by tensor, and empty if nothing was measured.
  std::vector<TensorCost> costs_;
  std::shared_ptr<MappedStore> store_;
  std::vector<TensorView> masters_;
  std::map<std::size_t, std::uint64_t> weight_digests_;
};

}  // namespace shardwise
