#include "store/mapped_store.h"

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "util/errors.h"
#include "util/lists.h"

namespace shardwise {
namespace {

/// The limit follows this many uses, so that one huge tensor raises it only during its own turn.
constexpr std::size_t kLatestUses = 32;
/// Each transfer has a thread, and more at once would not make a disk faster.
constexpr std::size_t kMostWrites = 16;
constexpr std::size_t kMostReads = 4;
/// The kernel reads ahead of a fault by less than this.
constexpr std::int64_t kKernelReadAhead = 32 << 20;

/// These are the stores of this process.
struct Registry {
  std::mutex mutex;
  std::vector<std::weak_ptr<MappedStore>> stores;

  static Registry& get() {
    static Registry registry;
    return registry;
  }
};

}  // namespace

MappedStore::MappedStore(const std::filesystem::path& folder, std::int64_t least_limit)
    : file_(folder), least_limit_(least_limit), process_(::getpid()) {}

std::shared_ptr<MappedStore> MappedStore::make(const std::filesystem::path& folder,
                                               std::int64_t least_limit) {
  std::shared_ptr<MappedStore> store(new MappedStore(folder, least_limit));
  Registry& registry = Registry::get();
  const std::scoped_lock lock(registry.mutex);
  std::erase_if(registry.stores, [](const auto& known) { return known.expired(); });
  registry.stores.push_back(store);
  return store;
}

void MappedStore::use_in_any(const TensorView& view) {
  Registry& registry = Registry::get();
  std::unique_lock lock(registry.mutex);
  const auto stores = mapped(registry.stores, [](const auto& known) { return known.lock(); });
  lock.unlock();
  for (const std::shared_ptr<MappedStore>& store : stores) {
    if (!store || !store->holds(view.data)) continue;
    store->use(view);
    store->require_intact();
  }
}

void MappedStore::require_room(std::int64_t bytes) const {
  const std::scoped_lock lock(mutex_);
  require_intact();
  file_.require_room(bytes);
}

TensorView MappedStore::allocate(DType dtype, std::int64_t size) {
  const std::scoped_lock lock(mutex_);
  require_intact();
  const MappedFile::Pages pages = file_.take(std::max<std::int64_t>(size * item_size(dtype), 1));
  Array& array = *(arrays_[pages.data()] = std::make_unique<Array>(Array{pages}));
  array.in_history = history_.insert(history_.end(), &array);
  const auto release = [store = shared_from_this(), address = pages.data()](void*) {
    // A forked child shares the file, and must not free what its parent still uses.
    if (::getpid() == store->process_) return store->release(address);
    // It has none of the threads either, so it must never destroy the store and wait for them.
    static auto* const kept = new std::vector<std::shared_ptr<MappedStore>>();
    kept->push_back(store);
  };
  return {pages.data(), size, dtype, Device::kCpu, std::shared_ptr<void>(pages.data(), release)};
}

TensorView MappedStore::copy_of(const TensorView& values) {
  use_in_any(values);
  TensorView copy = allocate(values.dtype, values.size);
  use(copy);
  require_intact();
  if (values.size > 0) std::memcpy(copy.data, values.data, values.bytes());
  return copy;
}

void MappedStore::release(std::byte* address) {
  const std::scoped_lock lock(mutex_);
  Array& array = *arrays_.at(address);
  await(array);
  move(array, State::kOnDisk);
  history_.erase(array.in_history);
  file_.give_back(array.pages);
  arrays_.erase(address);
}

MappedStore::Array* MappedStore::find(const void* address) const {
  const auto* byte = static_cast<const std::byte*>(address);
  const auto after = arrays_.upper_bound(byte);
  if (after == arrays_.begin()) return nullptr;
  Array& array = *std::prev(after)->second;
  return byte < std::to_address(array.pages.end()) ? &array : nullptr;
}

bool MappedStore::holds(const void* address) const {
  const std::scoped_lock lock(mutex_);
  return find(address) != nullptr;
}

std::int64_t MappedStore::limit() const {
  return std::max(least_limit_, kResidentArrays * std::ranges::max(latest_sizes_));
}

std::vector<MappedStore::Array*> MappedStore::find_all(
    std::span<const void* const> addresses) const {
  std::vector<Array*> found = mapped(addresses, [&](const void* at) { return find(at); });
  std::erase(found, nullptr);
  return found;
}

void MappedStore::begin_use(std::span<Array* const> wanted) {
  ++uses_;
  latest_sizes_.push_back(std::ranges::max(mapped(wanted, &Array::bytes)));
  if (latest_sizes_.size() > kLatestUses) latest_sizes_.pop_front();
  for (Array* array : wanted) {
    array->used_in = uses_;
    if (array->state == State::kResident) move(*array, State::kResident);
  }
}

void MappedStore::use(std::span<const void* const> addresses) {
  const std::scoped_lock lock(mutex_);
  const std::vector<Array*> wanted = find_all(addresses);
  if (wanted.empty()) return;
  begin_use(wanted);
  for (Array* array : wanted) {
    const bool is_first_use = array->state != State::kResident || array->transfer.valid();
    bring_in(*array);
    std::vector<Array*> next;
    for (auto at = std::next(array->in_history);
         is_first_use && at != history_.end() && next.size() < kMostReads; ++at) {
      next.push_back(*at);
    }
    read_ahead(next);
    history_.splice(history_.end(), history_, array->in_history);
  }
  make_room(0);
}

void MappedStore::use_in_pass(std::span<const void* const> addresses,
                              std::span<const void* const> next) {
  const std::scoped_lock lock(mutex_);
  const std::vector<Array*> wanted = find_all(addresses);
  if (wanted.empty()) return;
  begin_use(wanted);
  for (Array* array : wanted) bring_in(*array);
  read_ahead(find_all(next));
  make_room(0);
}

void MappedStore::bring_in(Array& array) {
  await(array);
  if (array.state == State::kResident) return;
  move(array, State::kOnDisk);
  make_room(array.bytes());
  move(array, State::kResident);
  attempt([&] { file_.read(array.pages); });
}

void MappedStore::read_ahead(std::span<Array* const> next) {
  std::int64_t bytes = 0;
  for (Array* const coming : next) {
    Array& array = *coming;
    bytes += array.bytes();
    if (bytes > limit() / kResidentArrays) return;
    if (array.state != State::kOnDisk) continue;
    make_room(array.bytes());
    if (resident_bytes_ + writing_bytes_ + array.bytes() > limit()) return;
    move(array, State::kResident);
    array.transfer = std::async(std::launch::async, &MappedFile::read, &file_, array.pages);
  }
}

// The last share of the limit is for writes, so that they run beside the caller's work.
void MappedStore::make_room(std::int64_t bytes) {
  const std::int64_t most = limit();
  const auto finish_oldest_write = [&] {
    await(*writing_.front());
    move(*writing_.front(), State::kOnDisk);
  };
  while (resident_bytes_ + bytes > most - most / kResidentArrays && !resident_.empty() &&
         resident_.front()->used_in != uses_) {
    if (writing_.size() == kMostWrites) finish_oldest_write();
    start_evicting(*resident_.front());
  }
  while (resident_bytes_ + writing_bytes_ + bytes > most && !writing_.empty()) {
    finish_oldest_write();
  }
}

void MappedStore::start_evicting(Array& array) {
  await(array);
  move(array, State::kWriting);
  array.transfer = std::async(std::launch::async, &MappedFile::evict, &file_,
                              file_.place_of(array.pages, array.pages.data()),
                              file_.place_of(gap_around(array), array.pages.data()));
}

MappedFile::Pages MappedStore::gap_around(const Array& array) const {
  std::byte* begin = array.pages.data() - kKernelReadAhead;
  std::byte* end = std::to_address(array.pages.end()) + kKernelReadAhead;
  for (const Array* other : resident_) {
    if (other->pages.data() < array.pages.data()) {
      begin = std::max(begin, std::to_address(other->pages.end()));
    } else {
      end = std::min(end, other->pages.data());
    }
  }
  return {begin, end};
}

// It goes to the end of its queue, even if its state stays.
void MappedStore::move(Array& array, State state) {
  const auto queue = [&]() -> Arrays& {
    return array.state == State::kResident ? resident_ : writing_;
  };
  const auto total = [&]() -> std::int64_t& {
    return array.state == State::kResident ? resident_bytes_ : writing_bytes_;
  };
  if (array.state != State::kOnDisk) {
    queue().erase(array.in_queue);
    total() -= array.bytes();
  }
  array.state = state;
  if (array.state != State::kOnDisk) {
    array.in_queue = queue().insert(queue().end(), &array);
    total() += array.bytes();
  }
}

void MappedStore::await(Array& array) {
  if (array.transfer.valid()) attempt([&] { array.transfer.get(); });
}

void MappedStore::attempt(const std::function<void()>& transfer) {
  try {
    transfer();
  } catch (const Error& error) {
    if (!failure_.empty()) return;
    failure_ = error.what();
    file_.detach();
  }
}

void MappedStore::evict_all() {
  const std::scoped_lock lock(mutex_);
  for (Array* array : history_) {
    await(*array);
    move(*array, State::kOnDisk);
  }
  attempt([&] { file_.evict_all(); });
}

std::string MappedStore::failure() const {
  const std::scoped_lock lock(mutex_);
  return failure_;
}

void MappedStore::require_intact() const { throw_if_any(failure()); }

void MappedStore::forget_failure() {
  const std::scoped_lock lock(mutex_);
  if (failure_.empty()) return;
  evict_all();
  file_.attach();
  failure_.clear();
}

std::int64_t MappedStore::resident_bytes() const {
  const std::scoped_lock lock(mutex_);
  return file_.resident_bytes();
}

}  // namespace shardwise
