#include "custom/owned_state.h"

#include <array>
#include <cmath>

#include "comm/messages.h"
#include "shardwise/error.h"
#include "util/digest.h"
#include "util/text.h"

namespace shardwise {
OwnedState::OwnedState(EngineContext& context, std::size_t optimizer, bool replicated,
                       std::int64_t least_resident)
    : mesh_(context.plan.mesh),
      table_(context.table),
      backend_(*context.backend),
      shard_group_(*context.shard_group),
      dp_group_(*context.dp_group),
      optimizer_(optimizer),
      replicated_(replicated),
      loads_(replicated ? 1 : mesh_.shard_size) {
  if (context.plan.placement.offload == Offload::kDisk) {
    store_ = MappedStore::make(context.plan.placement.offload_dir, least_resident);
  }
}

void OwnedState::grow() {
  assign_fresh();
  allocate_masters();
}

void OwnedState::assign_fresh() {
  has_owner_.resize(table_.size());
  owners_.resize(table_.size());
  dealt_.resize(table_.size());
  masters_.resize(table_.size());

  std::vector<std::size_t> fresh;
  for (const std::size_t tensor : where(table_.of_optimizer(optimizer_, table_.placed()))) {
    if (!has_owner_[tensor]) fresh.push_back(tensor);
  }
  const auto shapes = mapped(fresh, [&](std::size_t tensor) { return table_.whole_shape(tensor); });
  const std::vector<int> assigned = assign_owners(shapes, loads_);
  for (std::size_t i = 0; i < fresh.size(); ++i) {
    has_owner_[fresh[i]] = true;
    owners_[fresh[i]] = dealt_[fresh[i]] = assigned[i];
  }
}

void OwnedState::start(const Costs& costs) {
  assign_fresh();
  if (!is_replicated()) {
    std::vector<TensorCost> mine(table_.size());
    for (const std::size_t tensor : where(has_owner_)) {
      const auto found =
          costs.find({table_.group_in_optimizer(tensor), table_.whole_shape(tensor)});
      if (found != costs.end()) mine[tensor] = found->second;
    }
    mine = exchange_values(std::move(mine),
                           [&](const TensorView& bytes) { return dp_group_.broadcast(bytes, 0); });
    if (sum_over(mine, &TensorCost::work) > 0) {
      costs_ = std::move(mine);
      owners_ = balance_owners(dealt_, costs_, mesh_.shard_size);
    }
  }
  allocate_masters();
}

OwnedState::Moves OwnedState::moves() const {
  Moves moves;
  for (const std::size_t tensor : where(has_owner_)) {
    if (owners_[tensor] != dealt_[tensor]) moves[table_[tensor].name] = owners_[tensor];
  }
  return moves;
}

OwnedState::Assignment OwnedState::move_owners(const Moves& moves) {
  grow();
  Assignment before{owners_, masters_};
  for (const std::size_t tensor : where(has_owner_)) {
    const auto moved = moves.find(table_[tensor].name);
    const bool counts =
        moved != moves.end() && moved->second >= 0 && moved->second < std::ssize(loads_);
    owners_[tensor] = counts ? moved->second : dealt_[tensor];
    if (!owns(tensor)) masters_[tensor] = {};
  }
  weight_digests_.clear();
  allocate_masters();
  return before;
}

void OwnedState::undo(Assignment before) {
  owners_ = std::move(before.owners);
  masters_ = std::move(before.masters);
}

std::string OwnedState::owners_signature() const {
  std::uint64_t hash = 0;
  for (const auto& [name, owner] : moves()) hash = digest(concat(name, " ", owner), hash);
  return concat("the owners of its own run or of a state_dict (hash ", std::hex, hash, ")");
}

std::string OwnedState::describe_owners() const {
  if (is_replicated()) return "";
  const auto most_work = [&](std::span<const int> owners) {
    return static_cast<double>(
        highest_cost(owners.first(costs_.size()), costs_, mesh_.shard_size).work);
  };
  if (owners_ == dealt_) return "owners are dealt by shape and size";
  if (costs_.empty()) return "owners are those of the loaded state_dict";
  return concat("owners are balanced by measured cost: the busiest has ",
                std::lround(100 * most_work(owners_) / most_work(dealt_)),
                "% of the work that shape and size would give it");
}

bool OwnedState::needs_master(std::size_t tensor) const {
  const bool is_out_of_reach =
      table_.unit_of(tensor) || table_.split_of(tensor) != nullptr || backend_.offloads();
  return owns(tensor) && (!arrays_of(tensor).empty() || is_out_of_reach);
}

bool OwnedState::belongs_on_disk(std::size_t tensor) const {
  const std::int64_t bytes = table_.whole_size(tensor) * item_size(DType::kFloat32);
  return store_ && bytes >= MappedStore::kSmallestArray && needs_master(tensor);
}

// This may run on one rank alone, so a master that finds no space on disk gets memory for now.
// reserve() then moves it, or tells all ranks why it cannot.
void OwnedState::allocate_masters() {
  std::vector<std::size_t> missing;
  std::int64_t disk_bytes = 0;
  for (const std::size_t tensor : where(has_owner_)) {
    if (!needs_master(tensor) || masters_[tensor].owner) continue;
    missing.push_back(tensor);
    if (belongs_on_disk(tensor))
      disk_bytes += table_.whole_size(tensor) * item_size(DType::kFloat32);
  }
  if (disk_bytes > 0) {
    error_from<Error>([&] {
      store_->require_room(disk_bytes);
      for (const std::size_t t : missing) {
        if (!belongs_on_disk(t)) continue;
        masters_[t] = store_->allocate(DType::kFloat32, table_.whole_size(t));
      }
    });
  }
  for (const std::size_t t : missing) {
    if (masters_[t].owner) continue;
    masters_[t] = backend_.allocate_state(DType::kFloat32, table_.whole_size(t));
  }
}

void OwnedState::reserve() {
  if (!store_ || !store_->failure().empty()) return;
  std::vector<std::size_t> strays = where(has_owner_);
  std::erase_if(strays, [&](std::size_t t) {
    return !belongs_on_disk(t) || store_->holds(masters_[t].data);
  });
  store_->require_room(sum_over(strays, [&](std::size_t t) { return masters_[t].bytes(); }));
  for (const std::size_t tensor : strays) masters_[tensor] = store_->copy_of(masters_[tensor]);
}

const TensorView& OwnedState::open(std::size_t tensor, std::optional<std::size_t> next) {
  if (store_) {
    store_->use_in_pass(std::array<const void*, 1>{masters_[tensor].data},
                        std::array<const void*, 1>{next ? masters_[*next].data : nullptr});
  }
  return masters_[tensor];
}

void OwnedState::note_rounded(std::size_t tensor) {
  const TensorView& weight = table_[tensor].weight;
  if (belongs_on_disk(tensor) && weight.device == Device::kCpu) {
    weight_digests_[tensor] = digest_of_bytes(weight);
  }
}

bool OwnedState::take_is_unedited(std::size_t tensor) {
  const auto known = weight_digests_.extract(tensor);
  return known && known.mapped() == digest_of_bytes(table_[tensor].weight);
}

bool OwnedState::is_owner(int rank, std::size_t tensor) const {
  return has_owner_[tensor] && (replicated_ || owners_[tensor] == rank % mesh_.shard_size);
}

std::vector<std::string_view> OwnedState::arrays_of(std::size_t tensor) const {
  if (tensor >= has_owner_.size() || !has_owner_[tensor] || !table_.dtypes(tensor).has_master())
    return {};
  return {kMasterName};
}

std::vector<Segment> OwnedState::held(std::string_view /*array*/) const {
  std::vector<Segment> segments;
  for (const std::size_t tensor : where(has_owner_)) {
    const std::int64_t size = table_.whole_size(tensor);
    if (owns(tensor) && size > 0) segments.push_back({.tensor = tensor, .end = size});
  }
  return segments;
}

bool OwnedState::is_elsewhere(std::size_t tensor) const {
  return tensor < has_owner_.size() && has_owner_[tensor] && !owns(tensor);
}

void OwnedState::visit(Access access, const StateVisitor& visitor) {
  was_written_ = was_written_ || access != Access::kRead;
  if (access != Access::kRead) weight_digests_.clear();
  if (store_ && access == Access::kOverwrite) store_->forget_failure();
  for (const StatePiece& piece : pieces()) {
    open(piece.tensor);
    if (store_) store_->require_intact();
    visitor({&piece, 1});
  }
  evict();
}

void OwnedState::evict() {
  if (!store_) return;
  store_->evict_all();
  store_->require_intact();
}

void OwnedState::gather(std::size_t tensor, std::string_view /*array*/, const TensorView& full) {
  if (owns(tensor)) backend_.copy_one(full, open(tensor));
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
