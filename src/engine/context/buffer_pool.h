#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <vector>

#include "backend/backend.h"
#include "comm/communicator.h"

namespace shardwise {

/// Messages reuse this memory. A buffer is free again when the last view of it is gone.
class BufferPool {
 public:
  explicit BufferPool(Backend& backend) : backend_(backend) {}

  /// Its contents are arbitrary.
  TensorView take(DType dtype, std::int64_t size) { return take_from(free_, dtype, size); }

  /// This is take() for the memory of Backend::allocate_state().
  TensorView take_as_state(DType dtype, std::int64_t size);

  [[nodiscard]] std::int64_t bytes() const;

 private:
  TensorView take_from(std::vector<TensorView>& pool, DType dtype, std::int64_t size);

  Backend& backend_;
  std::vector<TensorView> free_;
  std::vector<TensorView> offloaded_;
};

/// This holds the transfers in flight, each with what to do when it arrives. Only a few may be in
/// flight at once, which bounds their memory.
class TransferWindow {
 public:
  /// This many stay in flight, besides the one that is being started.
  explicit TransferWindow(std::size_t depth = 2) : depth_(depth) {}

  /// A null `transfer` has arrived already.
  void push(Pending transfer, std::function<void()> on_arrival = {});
  void drain();

 private:
  struct Entry {
    Pending transfer;
    std::function<void()> on_arrival;
  };

  void finish_oldest();

  std::size_t depth_;
  std::deque<Entry> entries_;
};

}  // namespace shardwise
