#include "engine/update/full_weights.h"

namespace shardwise {

std::vector<TensorView> whole_weights(Workspace& space, Updater& updater) {
  const TensorTable& table = space.table;
  std::vector<bool> floating;
  for (const Parameter& p : table.tensors()) floating.push_back(p.weight.dtype != DType::kByte);
  std::vector<TensorView> wholes = space.allocate_wholes(floating);

  std::vector<TensorView> mastered(table.size());
  Wholes unsharded;
  for (std::size_t tensor = 0; tensor < table.size(); ++tensor) {
    if (!floating[tensor]) continue;
    const TensorView& weight = table[tensor].weight;
    if (table.is_placed(tensor) && weight.dtype != DType::kFloat32) {
      mastered[tensor] = wholes[tensor];
    }
    if (!table.unit_of(tensor)) unsharded[tensor] = weight;
  }
  updater.gather_masters(mastered);

  const auto follow = [&](const Wholes& weights) {
    std::vector<Copy> masters;
    std::vector<Copy> others;
    for (const auto& [tensor, weight] : weights) {
      (mastered[tensor].data == nullptr ? others : masters).push_back({wholes[tensor], weight});
    }
    space.backend->refresh_masters(masters);
    space.backend->copy(others);
  };
  follow(unsharded);
  for (std::size_t unit = 0; unit < space.partition.units.size(); ++unit) {
    follow(space.shards.copy_of(unit));
  }
  return wholes;
}

}  // namespace shardwise
