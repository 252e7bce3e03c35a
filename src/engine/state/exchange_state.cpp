#include "engine/state/exchange_state.h"

#include <stdexcept>

#include "util/errors.h"
#include "util/lists.h"

namespace shardwise {

std::vector<std::string_view> ExchangeState::array_names() const {
  if (!context_.plan.has_exchange_errors()) return {};
  return {kWorkerErrorName, kServerErrorName};
}

std::vector<std::string_view> ExchangeState::arrays_of(std::size_t tensor) const {
  if (errors_.buckets() == 0 || !context_.table.is_placed(tensor)) return {};
  return array_names();
}

std::vector<StatePiece> ExchangeState::pieces_in(std::size_t bucket,
                                                 const ExchangeErrors::Arrays& arrays) const {
  std::vector<StatePiece> pieces;
  for (const std::string_view array : array_names()) {
    const TensorView& flat = is_per_replica(array) ? arrays.worker : arrays.server;
    const Range range = held_range(context_.table, bucket, cut_of(array));
    for (const Segment& s : context_.table.buckets()[bucket].segments_in(range)) {
      pieces.push_back(StatePiece::in(flat, array, s));
    }
  }
  return pieces;
}

std::vector<StatePiece> ExchangeState::pieces() const {
  std::vector<StatePiece> all;
  for (std::size_t bucket = 0; bucket < errors_.buckets(); ++bucket) {
    extend(all, pieces_in(bucket, {}));
  }
  return all;
}

void ExchangeState::visit(Access access, const StateVisitor& visitor) {
  if (access == Access::kOverwrite) errors_.store().forget_failure();
  // They came from the errors that are about to be replaced.
  if (access != Access::kRead) errors_.drop_pending();
  for (std::size_t bucket = 0; bucket < errors_.buckets(); ++bucket) {
    const ExchangeErrors::Arrays arrays = errors_.open(bucket, access);
    throw_if_any(failure());
    visitor(pieces_in(bucket, arrays));
  }
  errors_.store().flush();
  throw_if_any(failure());
}

void ExchangeState::gather(std::size_t /*tensor*/, std::string_view /*array*/,
                           const TensorView& /*full*/) {
  throw std::logic_error("the errors of the exchange are no part of an optimizer's own state");
}

}  // namespace shardwise
