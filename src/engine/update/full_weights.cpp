#include "engine/update/full_weights.h"

#include "util/lists.h"

namespace shardwise {

std::vector<TensorView> full_weights(EngineContext& context, Updater& updater) {
  const TensorTable& table = context.table;
  const std::vector<bool> floating =
      mapped(table.tensors(), [](const Parameter& p) { return p.weight.dtype != DType::kByte; });
  std::vector<TensorView> full = context.allocate_full(floating);

  std::vector<TensorView> mastered(table.size());
  FullTensors unsharded;
  for (const std::size_t tensor : where(floating)) {
    const bool has_master = table.is_placed(tensor) && table.dtypes(tensor).has_master();
    if (has_master) mastered[tensor] = full[tensor];
    if (!table.unit_of(tensor)) unsharded[tensor] = table[tensor].weight;
  }
  updater.gather_masters(mastered);

  const auto follow = [&](const FullTensors& weights) {
    std::vector<Copy> masters;
    std::vector<Copy> others;
    for (const auto& [tensor, weight] : weights) {
      (mastered[tensor].data == nullptr ? others : masters).push_back({full[tensor], weight});
    }
    context.backend->refresh_masters(masters);
    context.backend->copy(others);
  };
  follow(unsharded);
  for (std::size_t unit = 0; unit < context.partition.units.size(); ++unit) {
    follow(context.shards.copy_of(unit));
  }
  return full;
}

}  // namespace shardwise
