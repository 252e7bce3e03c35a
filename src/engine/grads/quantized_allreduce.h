#pragma once

#include <span>

#include "engine/grads/exchange_errors.h"

namespace shardwise {

/// Collective. Replaces this rank's fp32 shard of each bucket by the sum over the replicas, which
/// travels at the plan's `exchange_bits` both ways.
///
/// Each replica is the *server* of its subshard. It adds all replicas' rounded values in fp32, in
/// their order, and sends the rounded sum back. Values that stay on their rank are rounded too, so
/// all replicas get the same bits, wherever the buckets are cut.
void quantized_allreduce(EngineContext& context, std::span<const TensorView> shards,
                         ExchangeErrors& errors);

}  // namespace shardwise
