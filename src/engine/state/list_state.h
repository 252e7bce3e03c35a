#pragma once

#include <cstddef>
#include <vector>

#include "engine/state/optimizer_state.h"

namespace shardwise {

/// This shows the states of a list of optimizers as one. Each tensor has its optimizer's.
class ListState final : public OptimizerState {
 public:
  ListState(const TensorTable& table, std::vector<OptimizerState*> members)
      : table_(table), members_(std::move(members)) {}

  std::vector<OptimizerState*> members() override { return members_; }

  [[nodiscard]] std::vector<std::string_view> array_names() const override;
  [[nodiscard]] std::vector<std::string_view> arrays_of(std::size_t tensor) const override {
    return of(tensor).arrays_of(tensor);
  }
  void require(std::size_t tensor, std::string_view array) override {
    of(tensor).require(tensor, array);
  }
  [[nodiscard]] std::vector<Segment> held(std::string_view array) const override;
  [[nodiscard]] Cut cut_of(std::string_view array) const override;
  [[nodiscard]] bool is_first_copy(std::size_t tensor, std::string_view array) const override {
    return of(tensor).is_first_copy(tensor, array);
  }
  [[nodiscard]] bool joins_slices(std::size_t tensor) const override {
    return of(tensor).joins_slices(tensor);
  }
  void grow() override;
  [[nodiscard]] bool is_replicated() const override;
  [[nodiscard]] bool is_elsewhere(std::size_t tensor) const override {
    return of(tensor).is_elsewhere(tensor);
  }
  void visit(Access access, const StateVisitor& visitor) override;
  void gather(std::size_t tensor, std::string_view array, const TensorView& full) override {
    of(tensor).gather(tensor, array, full);
  }
  [[nodiscard]] std::vector<StatePiece> pieces() const override;
  void reserve() override;
  void evict() override;
  void discard() override;
  [[nodiscard]] std::string failure() const override;
  void after_load() override;
  [[nodiscard]] std::int64_t bytes() const override;
  StepCounts& counts(std::size_t tensor) override { return of(tensor).counts(tensor); }

 private:
  /// A tensor in no group has no state, which any member can say.
  [[nodiscard]] OptimizerState& of(std::size_t tensor) const {
    const bool is_trained = table_[tensor].group != Parameter::kNoGroup;
    return *members_[is_trained ? table_.optimizer_of(tensor) : 0];
  }

  const TensorTable& table_;
  std::vector<OptimizerState*> members_;
};

}  // namespace shardwise
