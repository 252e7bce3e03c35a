#include "engine/grads/exchange_errors.h"

#include <algorithm>

#include "util/lists.h"

namespace shardwise {

ExchangeErrors::ExchangeErrors(EngineContext& context, const OverflowGuard& guard)
    : context_(context), guard_(guard), store_(make_memory_store(*context.backend)) {}

void ExchangeErrors::grow() {
  if (!context_.plan.has_exchange_errors()) return;
  const TensorTable& table = context_.table;
  Backend& backend = *context_.backend;
  if (buckets_.empty()) store_ = context_.plan.placement.make_store(backend);
  for (std::size_t bucket = buckets_.size(); bucket < table.buckets().size(); ++bucket) {
    const std::int64_t shard = table.shard(bucket).size;
    const std::int64_t subshard = table.subshard(bucket).size;
    buckets_.push_back({store_->create(DType::kFloat32, shard),
                        store_->create(DType::kFloat32, subshard),
                        {backend.allocate_state(DType::kFloat32, shard),
                         backend.allocate_state(DType::kFloat32, subshard)}});
  }
}

void ExchangeErrors::discard() {
  if (buckets_.empty()) return;
  store_ = make_memory_store(*context_.backend);
  buckets_.clear();
  drop_pending();
}

ExchangeErrors::Arrays ExchangeErrors::open(std::size_t bucket, Access access) {
  return {store_->open(buckets_[bucket].worker, access),
          store_->open(buckets_[bucket].server, access)};
}

void ExchangeErrors::copy(std::size_t bucket, const Arrays& to, const Arrays& from,
                          const std::vector<bool>& tensors, double factor) {
  const TensorTable& table = context_.table;
  std::vector<Copy> copies;
  const auto add = [&](Range range, TensorView Arrays::*array) {
    for (const Segment& s : table.buckets()[bucket].segments_in(range)) {
      if (tensors[s.tensor]) copies.push_back({place_of(to.*array, s), place_of(from.*array, s)});
    }
  };
  add(table.shard(bucket), &Arrays::worker);
  add(table.subshard(bucket), &Arrays::server);
  context_.backend->copy(copies);
  if (factor != 1) context_.backend->scale(mapped(copies, &Copy::to), static_cast<float>(factor));
}

void ExchangeErrors::prepare() {
  grow();
  if (buckets_.empty()) return;
  is_pending_.resize(context_.table.size());
  is_pending_.flip();
  for (std::size_t bucket = 0; bucket < buckets_.size(); ++bucket) {
    copy(bucket, pending(bucket), open(bucket, Access::kRead), is_pending_, guard_.scale());
  }
  store_->flush();
  is_pending_.assign(is_pending_.size(), true);
}

void ExchangeErrors::keep_pending(double clip_factor) {
  if (!contains(is_pending_, true)) return;
  // The errors of a spike would drown the next gradients, so beyond this they are clipped with it.
  constexpr double kMostClipped = 16;
  const double factor = std::min(1.0, kMostClipped * clip_factor) / guard_.scale();
  is_pending_.resize(context_.table.size());
  const Access access = contains(is_pending_, false) ? Access::kUpdate : Access::kOverwrite;
  for (std::size_t bucket = 0; bucket < buckets_.size(); ++bucket) {
    copy(bucket, open(bucket, access), pending(bucket), is_pending_, factor);
  }
  store_->flush();
  drop_pending();
}

void ExchangeErrors::drop_pending(std::size_t tensor) {
  if (tensor < is_pending_.size()) is_pending_[tensor] = false;
}

std::int64_t ExchangeErrors::bytes() const {
  return sum_over(buckets_, [](const Entry& entry) {
    return entry.pending.worker.bytes() + entry.pending.server.bytes();
  });
}

}  // namespace shardwise
