// [Note: weights on disk]
//
// A rank that fails to read its shard cannot throw, since the others would wait for it. So before
// gathered weights are used, all ranks exchange their failures, and all throw at the same point.
//
// A write ends later than its call. If it fails, so does every read after it, and the next such
// exchange reports that.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "engine/context/bucket_all_gather.h"
#include "engine/context/holder_groups.h"
#include "engine/plan/tensor_table.h"

namespace shardwise {

class Coordinator;

/// This maps a tensor's index to its full values.
using FullTensors = std::map<std::size_t, TensorView>;

/// This holds this rank's shards of the units' weights, at stage 3, in memory or on disk.
///
/// A trained tensor is cut as its gradient is, so an update needs no communication. Frozen ones lie
/// in buckets that the rest of the engine does not know of, and move when they are placed. They are
/// cut as if they were trained, so a model and its running average have the same pieces.
class WeightShards {
 public:
  using Messages = std::vector<BucketAllGather::Message>;
  /// This must set all `values`, which are a tensor's elements from `begin` on.
  using Filler =
      std::function<void(std::size_t tensor, std::int64_t begin, const TensorView& values)>;

  WeightShards(TensorTable& table, Backend& backend, BufferPool& buffers,
               std::span<const HolderGroups> groups, std::span<const Unit> units, const Plan& plan,
               Coordinator& coordinator)
      : table_(table),
        backend_(backend),
        buffers_(buffers),
        groups_(groups),
        units_(units),
        plan_(plan),
        coordinator_(coordinator) {}

  /// Collective. Takes the weights over from the table; those without data start as zeros. Throws
  /// InvalidInput on all `ranks` if one has too little space.
  void take_weights(Communicator& ranks);

  /// Collective. Call this whenever the table has placed tensors. Until then it does nothing.
  void follow_layout();

  [[nodiscard]] bool is_on_disk() const { return plan_.placement.weights == Offload::kDisk; }

  /// Returns this rank's shard of a bucket of the table, as Store::open() does. It has no data if
  /// that is not sharded. If it could not be read, failure() says so afterwards.
  TensorView open(std::size_t bucket, Access access);
  void prefetch(std::size_t bucket);

  /// Returns the elements of a tensor that this rank holds.
  [[nodiscard]] std::vector<Range> pieces_of(std::size_t tensor) const;

  /// This is open() for one of those pieces, which may only be read or updated.
  TensorView open_piece(std::size_t tensor, Range piece, Access access);

  /// Replaces this rank's pieces of the `chosen` tensors. A shard with no others is not read.
  void fill(const std::vector<bool>& chosen, const Filler& filler);

  /// Returns the buckets of all units, those of frozen tensors included.
  [[nodiscard]] std::vector<Bucket> layouts() const;

  /// Starts to read the unit's shards from disk, in place of any that an earlier call has read.
  void read_ahead(std::size_t unit);

  /// Collective. Fills `full`, which may lack any of the unit's tensors.
  void all_gather(std::size_t unit, const FullTensors& full);

  /// Collective. These are the halves of all_gather(), for a unit that has no memory yet.
  [[nodiscard]] Messages start_all_gather(std::size_t unit);
  void finish_all_gather(Messages& messages, const FullTensors& full);

  /// Takes this rank's shards from `full`.
  void keep(std::size_t unit, const FullTensors& full);

  /// Collective. Returns the unit's weights, in new memory.
  [[nodiscard]] FullTensors copy_of(std::size_t unit);

  /// The version grows whenever anything but a step may have changed the weights.
  [[nodiscard]] std::int64_t version() const { return version_; }
  void note_edit() { ++version_; }

  /// These work as those of a Store do.
  void flush();
  [[nodiscard]] std::string failure() const;

  /// Collective. Flushes, and throws Error on all ranks if any has lost weights.
  void require_intact();

  /// If weights were lost, makes all of this rank's zero, in a new file. All must be filled next.
  void forget_failure();

  /// These count the shards, wherever they are, and the memory through which they stream.
  [[nodiscard]] std::int64_t bytes() const;
  [[nodiscard]] std::int64_t buffer_bytes() const { return store_ ? store_->buffer_bytes() : 0; }

 private:
  struct Shard {
    Bucket layout;
    /// This is its number in the store.
    std::size_t array = 0;
    bool is_frozen = false;
  };

  struct Piece {
    std::size_t array = 0;
    Segment segment;
  };

  [[nodiscard]] BucketAllGather all_gather_of(const Bucket& layout) const {
    return {backend_, buffers_, *groups_[layout.holders].shard};
  }
  std::size_t create_array(const Bucket& layout);
  void lay_out(std::size_t unit);
  void index_pieces(std::size_t unit);
  [[nodiscard]] FullTensors allocate_full(std::size_t unit) const;
  void write_changes(const Shard& shard, const FullTensorOf& full);
  TensorView open_array(std::size_t array, Access access);

  /// Calls `work` for each of the unit's shards, while the store fetches the next ones.
  void read_unit(std::size_t unit,
                 const std::function<void(const Bucket&, const TensorView&)>& work);

  /// Collective. See [Note: weights on disk].
  void exchange_failures();
  void all_gather_unchecked(std::size_t unit, const FullTensors& full);

  TensorTable& table_;
  Backend& backend_;
  BufferPool& buffers_;
  std::span<const HolderGroups> groups_;
  std::span<const Unit> units_;
  const Plan& plan_;
  Coordinator& coordinator_;
  /// There is none below stage 3.
  std::unique_ptr<Store> store_;
  /// This is indexed by unit, and is empty until take_weights().
  std::vector<std::vector<Shard>> shards_;
  std::map<std::size_t, std::size_t> bucket_arrays_;
  /// This is indexed by tensor.
  std::vector<std::vector<Piece>> pieces_;
  /// The last shard stays open, so that its small tensors do not each take it to the disk and back.
  TensorView last_opened_;
  std::optional<std::size_t> unit_ahead_;
  /// This is a loss that the store does not know of: too little space, or another rank's values.
  std::string failure_;
  std::int64_t version_ = 0;
};

}  // namespace shardwise
