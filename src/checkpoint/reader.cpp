#include "checkpoint/reader.h"

#include <algorithm>
#include <charconv>

#include "checkpoint/format/bounds.h"
#include "checkpoint/format/folder.h"
#include "checkpoint/format/safetensors.h"
#include "shardwise/error.h"
#include "util/digest.h"
#include "util/text.h"

namespace shardwise::checkpoint {
namespace {

/// This stays well below the usual limit on descriptors, however many ranks wrote the checkpoint.
constexpr std::size_t kMaxOpenFiles = 128;

/// Slices are put together, or taken apart, this many elements at a time.
constexpr std::int64_t kJoinedElements = 1 << 21;

/// Calls `work` for stretches of the whole tensor that have these elements of `slice` between them.
/// One is bounded in size, and starts and ends with an element of the slice.
void for_each_stretch(const Slice& slice, Range elements,
                      const std::function<void(Range whole, Range in_slice)>& work) {
  const auto in_whole = [&](std::int64_t at) { return slice.runs({at, 1}).front().in_whole; };
  for (std::int64_t at = elements.begin, end = at + elements.size; at < end;) {
    const std::int64_t first = in_whole(at);
    const std::int64_t most = std::min(kJoinedElements, in_whole(end - 1) + 1 - first);
    const std::int64_t count = slice.within({first, most}).size;
    work({first, in_whole(at + count - 1) + 1 - first}, {at, count});
    at += count;
  }
}

std::string checked_header(const File& file, const Part& part) {
  std::string start = read_header(file, part.bytes);
  if (digest(start) != part.header_checksum) {
    throw InvalidInput("its header does not match its checksum");
  }
  return start;
}

}  // namespace

Reader::Reader(const Path& folder) : Reader(folder, read_manifest_text(folder)) {
  for (std::size_t file = 0; file < manifest_.contents.files.size(); ++file) open(file);
}

Reader::Reader(Path folder, std::string manifest_text)
    : folder_(std::move(folder)), text_(std::move(manifest_text)) {
  try {
    manifest_ = parse_manifest(text_);
  } catch (const InvalidInput& error) {
    throw InvalidInput(concat(in_quotes(folder_ / kManifestName), " ", error.what()));
  }
  const std::vector<Part>& files = manifest_.contents.files;
  for (std::size_t file = 0; file < files.size(); ++file) file_of_rank_[files[file].rank] = file;
}

bool Reader::has(std::string_view key) const {
  return find_array(manifest_.contents.arrays, key).array != nullptr;
}

const Array& Reader::array(std::string_view key) const {
  if (const Array* found = find_array(manifest_.contents.arrays, key).array) return *found;
  throw InvalidInput(concat(in_quotes(folder_ / kManifestName), " lacks the array '", key, "'"));
}

Path Reader::path_of(std::size_t file) const {
  return folder_ / manifest_.contents.files[file].name;
}

const File& Reader::open(std::size_t file) {
  if (const auto found = open_.find(file); found != open_.end()) return found->second;
  File opened = File::open(path_of(file));
  const std::int64_t expected = manifest_.contents.files[file].bytes;
  if (const std::int64_t size = opened.size(); size != expected) {
    throw InvalidInput(concat(in_quotes(path_of(file)), " is ",
                              size < expected ? "truncated" : "damaged", ": it has ", size,
                              " bytes, but was saved with ", expected));
  }
  if (open_.size() == kMaxOpenFiles) open_.erase(std::prev(open_.end()));
  return open_.emplace(file, std::move(opened)).first->second;
}

void Reader::examine(std::size_t file, const std::function<void(const File&, const Part&)>& work) {
  const File& opened = open(file);
  try {
    work(opened, manifest_.contents.files[file]);
  } catch (const InvalidInput& error) {
    throw InvalidInput(concat(in_quotes(path_of(file)), " is damaged: ", error.what()));
  }
}

void Reader::refuse_missing(std::size_t file, std::string_view key, std::int64_t element) const {
  throw InvalidInput(concat(in_quotes(path_of(file)), " lacks '", key, "' from element ", element));
}

Reader::Place Reader::find_in_index(std::string_view key, std::int64_t element) {
  const FoundArray found = find_array(manifest_.contents.arrays, key);
  const int rank = found.rank_with(element);
  if (!file_of_rank_.contains(rank)) {
    throw InvalidInput(concat(in_quotes(folder_ / kManifestName), " lacks the file of rank ", rank,
                              ", which has a part of '", key, "'"));
  }
  const std::size_t file = file_of_rank_.at(rank);
  std::optional<PieceRecord> record;
  examine(file, [&](const File& opened, const Part& part) {
    PieceIndex& index = indexes_.try_emplace(file, opened, part).first->second;
    record = index.find(opened, digest(key), element);
  });
  if (!record) refuse_missing(file, key, element);

  const auto [begin, size] = record->elements;
  const std::int64_t width = found.array->type->bytes;
  if (begin < 0 || begin > element || size <= element - begin ||
      size > std::min(found.array->size() - begin, kMaxPieceBytes / width) || record->offset < 0 ||
      record->offset > manifest_.contents.files[file].bytes - size * width) {
    refuse_missing(file, key, element);
  }
  return {{file, record->elements, record->checksum}, record->offset};
}

const Reader::Header& Reader::header_of(std::size_t file) {
  if (const auto found = headers_.find(file); found != headers_.end()) return found->second;
  Header header;
  examine(file, [&](const File& opened, const Part& part) {
    for (const Entry& entry : parse_header(checked_header(opened, part), part.bytes)) {
      const std::string& name = entry.name;
      const std::size_t mark = name.rfind('@');
      std::int64_t begin = -1;
      if (mark != std::string::npos) {
        std::from_chars(name.data() + mark + 1, name.data() + name.size(), begin);
      }
      if (begin < 0) throw InvalidInput(concat("'", name, "' is no part of an array"));
      header[{name.substr(0, mark), begin}] = {entry.offset, entry.bytes()};
    }
  });
  return headers_.emplace(file, std::move(header)).first->second;
}

Reader::Place Reader::find_in_header(std::string_view key, std::int64_t element) {
  const Array& saved = array(key);
  const auto begin_of = [](const Piece& piece) { return piece.elements.begin; };
  const Piece& piece = *(std::ranges::upper_bound(saved.pieces, element, {}, begin_of) - 1);
  const Header& header = header_of(piece.file);
  const std::int64_t width = saved.type->bytes;
  auto entry = header.upper_bound({std::string(key), piece.elements.begin});
  if (entry != header.begin() && (--entry)->first.first == key) {
    const std::int64_t skipped = (piece.elements.begin - entry->first.second) * width;
    const auto [offset, bytes] = entry->second;
    if (skipped + piece.elements.size * width <= bytes) return {piece, offset + skipped};
  }
  refuse_missing(piece.file, key, piece.elements.begin);
}

void Reader::require_elements(std::string_view key, Range elements) const {
  const std::int64_t end = elements.begin + elements.size;
  if (end > array(key).size() || elements.begin < 0 || elements.size < 0) {
    throw InvalidInput(concat("'", key, "' has no elements ", elements.begin, " to ", end));
  }
}

void Reader::for_each_piece(std::string_view key, Range elements,
                            const std::function<void(const Place&)>& use) {
  require_elements(key, elements);
  for (std::int64_t at = elements.begin; at < elements.begin + elements.size;) {
    const Place place = manifest_.version == 1 ? find_in_header(key, at) : find_in_index(key, at);
    const Range has = place.piece.elements;
    if (at > elements.begin && has.begin != at) refuse_missing(place.piece.file, key, at);
    use(place);
    at = has.begin + has.size;
  }
}

std::string_view Reader::fetch(std::string_view key, const Place& place) {
  const Piece& piece = place.piece;
  const std::size_t size = piece.elements.size * array(key).type->bytes;
  if (buffered_ && buffered_->identity() == place.identity() && buffer_.size() == size &&
      buffered_->piece.checksum == piece.checksum) {
    return {buffer_.data(), size};
  }
  buffered_.reset();
  buffer_.resize(size);
  open(piece.file).read(place.offset, buffer_);
  const std::string_view bytes(buffer_.data(), size);
  if (digest(bytes) != piece.checksum) {
    throw InvalidInput(concat(
        in_quotes(path_of(piece.file)), " is damaged: elements ", piece.elements.begin, " to ",
        piece.elements.begin + piece.elements.size, " of '", key, "' do not match their checksum"));
  }
  buffered_ = place;
  return bytes;
}

const std::vector<Slice>& Reader::saved_slices(std::string_view key) {
  if (const Split split{array(key).shape, array(key).split}; slices_.empty() || split != split_) {
    split_ = split;
    slices_ = Slice::all_of(split);
  }
  return slices_;
}

void Reader::verify(std::string_view key, Range elements, const SplitTensor* of_slice) {
  if (of_slice != nullptr) {
    const Slice& own = of_slice->own();
    if (of_slice->split.axes == array(key).split) {
      return verify_stored(key, {own.start() + elements.begin, elements.size});
    }
    return for_each_stretch(own, elements, [&](Range whole, Range) { verify(key, whole); });
  }
  if (array(key).split.empty()) return verify_stored(key, elements);
  require_elements(key, elements);
  for (const Slice& slice : saved_slices(key)) {
    const auto [begin, size] = slice.within(elements);
    verify_stored(key, {slice.start() + begin, size});
  }
}

void Reader::verify_stored(std::string_view key, Range elements) {
  for_each_piece(key, elements, [&](const Place& place) {
    if (verified_.contains(place.identity())) return;
    fetch(key, place);
    verified_.insert(place.identity());
  });
}

void Reader::verify_headers(std::size_t first, std::size_t step) {
  for (std::size_t file = first; file < manifest_.contents.files.size(); file += step) {
    examine(file, checked_header);
  }
}

void Reader::verify_all() {
  verify_headers(0, 1);
  for (std::size_t file = 0; file < manifest_.contents.files.size(); ++file) {
    if (manifest_.version == 1) continue;
    examine(file, [](const File& in, const Part& part) { PieceIndex(in, part).verify(in); });
  }
  const auto check = [&](const std::string& key) {
    read_stored(key, {0, array(key).size()},
                [](std::int64_t /*offset*/, std::string_view /*bytes*/) {});
  };
  for (const auto& [key, saved] : manifest_.contents.arrays) check(key);
  for (const SavedTensor& tensor : manifest_.tensors) {
    for (const auto& [name, copies] : tensor.state) {
      const bool listed_once = array(state_key(tensor.name, name, 0)).copies > 1;
      for (int i = 1; listed_once && i < copies; ++i) check(state_key(tensor.name, name, i));
    }
  }
}

std::vector<std::uint64_t> Reader::checksums(std::string_view key) {
  std::vector<std::uint64_t> all;
  for_each_piece(key, {0, array(key).size()},
                 [&](const Place& place) { all.push_back(place.piece.checksum); });
  return all;
}

void Reader::read(std::string_view key, Range elements, const Sink& sink) {
  array(key).split.empty() ? read_stored(key, elements, sink) : read_joined(key, elements, sink);
}

void Reader::read_joined(std::string_view key, Range elements, const Sink& sink) {
  require_elements(key, elements);
  const std::int64_t width = array(key).type->bytes;
  std::string joined;
  for (std::int64_t done = 0; done < elements.size; done += kJoinedElements) {
    const Range whole{elements.begin + done, std::min(kJoinedElements, elements.size - done)};
    joined.resize(whole.size * width);
    for (const Slice& slice : saved_slices(key)) {
      const Range part = slice.within(whole);
      const auto place = [&](std::int64_t offset, std::string_view bytes) {
        const Range arrived{part.begin + offset / width, std::ssize(bytes) / width};
        for (const auto [in_slice, in_whole, size] : slice.runs(arrived)) {
          bytes.copy(&joined[(in_whole - whole.begin) * width], size * width,
                     (in_slice - arrived.begin) * width);
        }
      };
      read_stored(key, {slice.start() + part.begin, part.size}, place);
    }
    sink(done * width, joined);
  }
}

void Reader::read_slice(std::string_view key, const SplitTensor& tensor, Range elements,
                        const Sink& sink) {
  const Slice& own = tensor.own();
  if (tensor.split.axes == array(key).split) {
    return read_stored(key, {own.start() + elements.begin, elements.size}, sink);
  }
  const std::int64_t width = array(key).type->bytes;
  for_each_stretch(own, elements, [&](Range whole, Range part) {
    std::string stretch;
    read(key, whole, [&](std::int64_t /*offset*/, std::string_view bytes) { stretch += bytes; });
    std::string taken;
    for (const Slice::Run& run : own.runs(part)) {
      taken.append(stretch, (run.in_whole - whole.begin) * width, run.size * width);
    }
    sink((part.begin - elements.begin) * width, taken);
  });
}

void Reader::read_stored(std::string_view key, Range elements, const Sink& sink) {
  const std::int64_t width = array(key).type->bytes;
  for_each_piece(key, elements, [&](const Place& place) {
    const Range has = place.piece.elements;
    const std::int64_t begin = std::max(has.begin, elements.begin);
    const std::int64_t end = std::min(has.begin + has.size, elements.begin + elements.size);
    sink((begin - elements.begin) * width,
         fetch(key, place).substr((begin - has.begin) * width, (end - begin) * width));
  });
}

void Reader::read(std::string_view key, std::int64_t begin, const TensorView& to, Backend* backend,
                  const SplitTensor* of_slice) {
  const auto sink = [&](std::int64_t offset, std::string_view bytes) {
    const TensorView target = bytes_of(to).slice(offset, std::ssize(bytes));
    if (backend != nullptr) return backend->copy_one(target, bytes_of(bytes));
    bytes.copy(static_cast<char*>(target.data), bytes.size());
  };
  const Range elements{begin, to.bytes() / array(key).type->bytes};
  of_slice != nullptr ? read_slice(key, *of_slice, elements, sink) : read(key, elements, sink);
}

std::string Reader::read_all(std::string_view key) {
  std::string bytes(array(key).bytes(), '\0');
  read(key, 0, {bytes.data(), std::ssize(bytes), DType::kByte});
  return bytes;
}

}  // namespace shardwise::checkpoint
