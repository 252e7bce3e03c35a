#include "checkpoint/part_writer.h"

#include <sys/mman.h>

#include <utility>

#include "shardwise/error.h"
#include "store/mapped_store.h"
#include "util/digest.h"
#include "util/text.h"

namespace shardwise::checkpoint {
namespace {

TensorView allocate_copy(std::int64_t bytes) {
  void* pages = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) {
    throw InvalidInput(concat("out of host memory: a save with wait=False needs ",
                              bytes_text(bytes), " for its copy; save with wait=True"));
  }
  ::madvise(pages, bytes, MADV_HUGEPAGE);
  // A DataLoader's workers that are forked during the save would keep the copy for their epoch.
  ::madvise(pages, bytes, MADV_DONTFORK);
  const std::shared_ptr<void> owner(pages, [bytes](void* start) { ::munmap(start, bytes); });
  return {pages, bytes, DType::kByte, Device::kCpu, owner};
}

}  // namespace

void PartWriter::add(const std::string& key, std::int64_t begin, const TensorView& values) {
  if (values.size == 0) return;
  add(key, {begin, values.bytes() / arrays_.at(key).type->bytes}, [values] { return values; });
}

void PartWriter::add(const std::string& key, Range elements, std::function<TensorView()> open) {
  announce(key, elements);
  values_.back() = std::move(open);
}

void PartWriter::add_full(const std::string& key, const ElementType& type, const Shape& shape,
                          const TensorView& values) {
  describe(key, {&type, shape, on_one_rank(element_count(shape), rank_)});
  add(key, 0, values);
}

void PartWriter::announce(const std::string& key, Range elements) {
  runs_.push_back({key, elements});
  values_.emplace_back();
}

void PartWriter::open(const Path& path, Writing writing) {
  layout_.emplace(path.filename().string(), rank_, std::move(arrays_), runs_);
  if (layout_->header().empty()) return;
  path_ = path;
  if (writing == Writing::kFromCopy) {
    copy_ = allocate_copy(layout_->bytes());
  } else {
    create_file();
  }
  write_ready();
}

void PartWriter::create_file() {
  const PartLayout& layout = layout_.value();
  file_ = File::create(path_);
  file_->reserve(layout.bytes());
  file_->append(layout.header());
}

void PartWriter::append(PartLayout::Slot& slot, const TensorView& host) {
  const std::string_view bytes(static_cast<const char*>(host.data), host.size);
  slot.record.checksum = digest(bytes);
  file_.value().append(bytes);
}

void PartWriter::write_ready() {
  std::vector<PartLayout::Slot>& slots = layout_.value().slots();
  for (; next_slot_ < slots.size(); ++next_slot_) {
    PartLayout::Slot& slot = slots[next_slot_];
    if (!values_[slot.run]) return;
    const TensorView bytes = bytes_of(values_[slot.run]());
    // A custom optimizer's state may be on disk, and must not all come into memory.
    if (slot.from == 0) MappedStore::use_in_any(bytes);
    if (!copy_) {
      if (std::ssize(buffer_) < slot.bytes) buffer_.resize(slot.bytes);
      const TensorView host{buffer_.data(), slot.bytes, DType::kByte};
      backend_.copy_one(host, bytes.slice(slot.from, slot.bytes));
      append(slot, host);
    } else if (slot.from == 0) {
      // A run's pieces are adjacent, and one large copy can use all threads.
      backend_.copy_one(copy_->slice(slot.record.offset, bytes.size), bytes);
    }
  }
}

void PartWriter::write(const std::string& key, std::int64_t begin, const TensorView& values) {
  const std::vector<PartLayout::Slot>& slots = layout_.value().slots();
  const std::size_t run = next_slot_ < slots.size() ? slots[next_slot_].run : runs_.size();
  if (run == runs_.size() || runs_[run].key != key || runs_[run].elements.begin != begin ||
      runs_[run].elements.size != values.size) {
    throw Error(concat("'", key, "' has elements from ", begin, " on that come out of order"));
  }
  values_[run] = [values] { return values; };
  write_ready();
  values_[run] = nullptr;
}

void PartWriter::release() {
  const std::vector<PartLayout::Slot>& slots = layout_.value().slots();
  if (next_slot_ < slots.size()) {
    throw Error(concat("'", runs_[slots[next_slot_].run].key, "' was not written"));
  }
  values_.clear();
}

Contents PartWriter::finish() {
  PartLayout& layout = layout_.value();
  if (const std::optional<TensorView> copy = std::exchange(copy_, std::nullopt)) {
    create_file();
    for (PartLayout::Slot& slot : layout.slots()) {
      append(slot, copy->slice(slot.record.offset, slot.bytes));
    }
  }
  if (file_) {
    file_->append(layout.index());
    file_->finish();
    File::open_folder(path_.parent_path()).sync();
  }
  return layout.share();
}

}  // namespace shardwise::checkpoint
