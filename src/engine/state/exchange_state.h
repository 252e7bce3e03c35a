#pragma once

#include "engine/grads/exchange_errors.h"
#include "engine/state/optimizer_state.h"

namespace shardwise {

inline constexpr std::string_view kWorkerErrorName = "exchange_worker_error";
inline constexpr std::string_view kServerErrorName = "exchange_server_error";

inline bool is_exchange_error(std::string_view array) {
  return array == kWorkerErrorName || array == kServerErrorName;
}

/// This shows the errors of the 8-bit exchange as state, so that they are saved and loaded beside
/// that of any optimizer. At other widths it has no arrays, and saved errors are passed over.
class ExchangeState final : public OptimizerState {
 public:
  ExchangeState(EngineContext& context, ExchangeErrors& errors)
      : context_(context), errors_(errors) {}

  [[nodiscard]] std::vector<std::string_view> array_names() const override;
  [[nodiscard]] std::vector<std::string_view> arrays_of(std::size_t tensor) const override;
  void require(std::size_t /*tensor*/, std::string_view /*array*/) override { errors_.grow(); }
  [[nodiscard]] std::vector<Segment> held(std::string_view array) const override {
    return held_segments(context_.table, cut_of(array));
  }
  [[nodiscard]] Cut cut_of(std::string_view array) const override {
    return is_per_replica(array) ? Cut::kShards : Cut::kSubshards;
  }
  [[nodiscard]] bool is_per_replica(std::string_view array) const override {
    return array == kWorkerErrorName;
  }
  [[nodiscard]] bool is_first_copy(std::size_t /*tensor*/,
                                   std::string_view /*array*/) const override {
    return true;
  }
  [[nodiscard]] bool is_replicated() const override { return errors_.buckets() == 0; }
  void visit(Access access, const StateVisitor& visitor) override;
  void gather(std::size_t tensor, std::string_view array, const TensorView& full) override;
  [[nodiscard]] std::vector<StatePiece> pieces() const override;
  void reserve() override { errors_.store().reserve(0); }
  [[nodiscard]] std::string failure() const override { return errors_.store().failure(); }
  void discard() override { errors_.discard(); }
  [[nodiscard]] std::int64_t bytes() const override { return errors_.bytes(); }

 private:
  [[nodiscard]] std::vector<StatePiece> pieces_in(std::size_t bucket,
                                                  const ExchangeErrors::Arrays& arrays) const;

  EngineContext& context_;
  ExchangeErrors& errors_;
};

}  // namespace shardwise
