#include "checkpoint/part_writer.h"

#include "shardwise/error.h"
#include "util/digest.h"
#include "util/text.h"

namespace shardwise::checkpoint {

void PartWriter::add(const std::string& key, std::int64_t begin, const TensorView& values) {
  if (values.size == 0) return;
  announce(key, {begin, values.bytes() / arrays_.at(key).type->bytes});
  values_.back() = values;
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

void PartWriter::open(const Path& path) {
  layout_.emplace(path.filename().string(), rank_, std::move(arrays_), runs_);
  if (layout_->header().empty()) return;
  path_ = path;
  file_ = File::create(path);
  file_->reserve(layout_->bytes());
  file_->append(layout_->header());
  write_ready();
}

void PartWriter::write_ready() {
  std::vector<PartLayout::Slot>& slots = layout_.value().slots();
  for (; next_slot_ < slots.size(); ++next_slot_) {
    PartLayout::Slot& slot = slots[next_slot_];
    const std::optional<TensorView>& values = values_[slot.run];
    if (!values) return;
    if (std::ssize(buffer_) < slot.bytes) buffer_.resize(slot.bytes);
    backend_.copy_one({buffer_.data(), slot.bytes, DType::kByte},
                      bytes_of(*values).slice(slot.from, slot.bytes));
    const std::string_view bytes(buffer_.data(), slot.bytes);
    slot.record.checksum = digest(bytes);
    file_.value().append(bytes);
  }
}

void PartWriter::write(const std::string& key, std::int64_t begin, const TensorView& values) {
  const std::vector<PartLayout::Slot>& slots = layout_.value().slots();
  const std::size_t run = next_slot_ < slots.size() ? slots[next_slot_].run : runs_.size();
  if (run == runs_.size() || runs_[run].key != key || runs_[run].elements.begin != begin ||
      runs_[run].elements.size != values.size) {
    throw Error(concat("'", key, "' has elements from ", begin, " on that come out of order"));
  }
  values_[run] = values;
  write_ready();
  values_[run].reset();
}

Contents PartWriter::finish() {
  PartLayout& layout = layout_.value();
  if (next_slot_ < layout.slots().size()) {
    throw Error(concat("'", runs_[layout.slots()[next_slot_].run].key, "' was not written"));
  }
  if (file_) {
    file_->append(layout.index());
    file_->finish();
    File::open_folder(path_.parent_path()).sync();
  }
  return layout.share();
}

}  // namespace shardwise::checkpoint
