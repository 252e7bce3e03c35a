#include "custom/owned_state.h"

#include "layout/owners.h"
#include "shardwise/error.h"

namespace shardwise {

OwnedState::OwnedState(EngineContext& context, std::size_t optimizer, bool replicated)
    : mesh_(context.plan.mesh),
      table_(context.table),
      backend_(*context.backend),
      shard_group_(*context.shard_group),
      optimizer_(optimizer),
      replicated_(replicated),
      loads_(replicated ? 1 : mesh_.shard_size) {
  if (context.plan.placement.offload == Offload::kDisk) {
    throw InvalidInput(
        "offload='disk' needs a built-in rule: any other optimizer keeps its state in tensors of "
        "its own, which cannot be streamed. Use offload='cpu', or a class from shardwise.optim");
  }
}

void OwnedState::grow() {
  has_owner_.resize(table_.size());
  owners_.resize(table_.size());
  masters_.resize(table_.size());

  std::vector<std::size_t> fresh;
  for (const std::size_t tensor : where(table_.of_optimizer(optimizer_, table_.placed()))) {
    if (!has_owner_[tensor]) fresh.push_back(tensor);
  }
  const auto shapes = mapped(fresh, [&](std::size_t tensor) { return table_[tensor].shape; });
  const std::vector<int> assigned = assign_owners(shapes, loads_);
  for (std::size_t i = 0; i < fresh.size(); ++i) {
    const std::size_t tensor = fresh[i];
    has_owner_[tensor] = true;
    owners_[tensor] = assigned[i];
    const bool is_out_of_reach = table_.unit_of(tensor) || backend_.offloads();
    if (owns(tensor) && (!arrays_of(tensor).empty() || is_out_of_reach)) {
      masters_[tensor] = backend_.allocate_state(DType::kFloat32, table_[tensor].weight.size);
    }
  }
}

bool OwnedState::owns(std::size_t tensor) const {
  return has_owner_[tensor] && (replicated_ || owners_[tensor] == mesh_.shard_rank());
}

std::vector<std::string_view> OwnedState::arrays_of(std::size_t tensor) const {
  if (tensor >= has_owner_.size() || !has_owner_[tensor] || !table_.dtypes(tensor).has_master())
    return {};
  return {kMasterName};
}

std::vector<Segment> OwnedState::held(std::string_view /*array*/) const {
  std::vector<Segment> segments;
  for (const std::size_t tensor : where(has_owner_)) {
    const std::int64_t size = table_[tensor].weight.size;
    if (owns(tensor) && size > 0) segments.push_back({.tensor = tensor, .end = size});
  }
  return segments;
}

bool OwnedState::is_first_copy(std::string_view /*array*/) const {
  return mesh_.dp_rank() < static_cast<int>(loads_.size());
}

bool OwnedState::is_elsewhere(std::size_t tensor) const {
  return tensor < has_owner_.size() && has_owner_[tensor] && !owns(tensor);
}

void OwnedState::visit(Access access, const StateVisitor& visitor) {
  was_written_ = was_written_ || access != Access::kRead;
  for (const StatePiece& piece : pieces()) visitor({&piece, 1});
}

void OwnedState::gather(std::size_t tensor, std::string_view /*array*/, const TensorView& full) {
  if (owns(tensor)) backend_.copy_one(full, masters_[tensor]);
  if (!replicated_) broadcast_tensors(shard_group_, {&full, 1}, {&owners_[tensor], 1});
}

std::vector<StatePiece> OwnedState::pieces() const {
  std::vector<StatePiece> all;
  for (std::size_t tensor = 0; tensor < masters_.size(); ++tensor) {
    if (masters_[tensor].size == 0 || arrays_of(tensor).empty()) continue;
    all.push_back({tensor, kMasterName, 0, masters_[tensor]});
  }
  return all;
}

}  // namespace shardwise
