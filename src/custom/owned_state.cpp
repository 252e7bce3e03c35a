#include "custom/owned_state.h"

#include "layout/owners.h"
#include "shardwise/error.h"

namespace shardwise {

OwnedState::OwnedState(EngineContext& context, bool replicated)
    : context_(context),
      replicated_(replicated),
      loads_(replicated ? 1 : context.plan.mesh.shard_size) {
  if (context.plan.placement.offload == Offload::kDisk) {
    throw InvalidInput(
        "offload='disk' needs a built-in rule: any other optimizer keeps its state in tensors of "
        "its own, which cannot be streamed. Use offload='cpu', or a class from shardwise.optim");
  }
}

void OwnedState::grow() {
  const TensorTable& table = context_.table;
  has_owner_.resize(table.size());
  owners_.resize(table.size());
  masters_.resize(table.size());

  std::vector<std::size_t> fresh;
  std::vector<Shape> shapes;
  for (std::size_t tensor = 0; tensor < table.size(); ++tensor) {
    if (!table.is_placed(tensor) || has_owner_[tensor]) continue;
    fresh.push_back(tensor);
    shapes.push_back(table[tensor].shape);
  }
  const std::vector<int> assigned = assign_owners(shapes, loads_);
  for (std::size_t i = 0; i < fresh.size(); ++i) {
    const std::size_t tensor = fresh[i];
    has_owner_[tensor] = true;
    owners_[tensor] = assigned[i];
    const bool is_out_of_reach = table.unit_of(tensor) || context_.backend->offloads();
    if (owns(tensor) && (!arrays_of(tensor).empty() || is_out_of_reach)) {
      masters_[tensor] =
          context_.backend->allocate_state(DType::kFloat32, table[tensor].weight.size);
    }
  }
}

bool OwnedState::owns(std::size_t tensor) const {
  return has_owner_[tensor] && (replicated_ || owners_[tensor] == context_.plan.mesh.shard_rank());
}

std::vector<std::string_view> OwnedState::arrays_of(std::size_t tensor) const {
  if (!has_owner_[tensor] || !context_.table.dtypes(tensor).has_master()) return {};
  return {kMasterName};
}

std::vector<Segment> OwnedState::held(std::string_view /*array*/) const {
  std::vector<Segment> segments;
  for (std::size_t tensor = 0; tensor < owners_.size(); ++tensor) {
    const std::int64_t size = context_.table[tensor].weight.size;
    if (owns(tensor) && size > 0) segments.push_back({.tensor = tensor, .end = size});
  }
  return segments;
}

bool OwnedState::is_first_copy(std::string_view /*array*/) const {
  return context_.plan.mesh.dp_rank() < static_cast<int>(loads_.size());
}

bool OwnedState::is_elsewhere(std::size_t tensor) const {
  return tensor < has_owner_.size() && has_owner_[tensor] && !owns(tensor);
}

void OwnedState::visit(Access /*access*/, const StateVisitor& visitor) {
  for (const StatePiece& piece : pieces()) visitor({&piece, 1});
}

std::vector<StatePiece> OwnedState::pieces() const {
  std::vector<StatePiece> all;
  for (std::size_t tensor = 0; tensor < masters_.size(); ++tensor) {
    if (masters_[tensor].size == 0 || arrays_of(tensor).empty()) continue;
    all.push_back({tensor, kMasterName, 0, masters_[tensor]});
  }
  return all;
}

std::int64_t OwnedState::bytes() const {
  std::int64_t total = 0;
  for (const TensorView& master : masters_) total += master.bytes();
  return total;
}

}  // namespace shardwise
