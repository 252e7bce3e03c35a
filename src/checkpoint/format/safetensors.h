// A safetensors file starts with the size of its header, in 8 bytes, and then that header.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/format/element_type.h"
#include "checkpoint/format/file.h"

namespace shardwise::checkpoint {

inline constexpr std::int64_t kSizeFieldBytes = 8;

struct Entry {
  std::string name;
  const ElementType* type = nullptr;
  Shape shape;
  /// The offset counts from the start of the file.
  std::int64_t offset = 0;

  [[nodiscard]] std::int64_t bytes() const { return element_count(shape) * type->bytes; }
};

/// Gives the entries aligned offsets with no gaps, and returns all that comes before the first.
std::string lay_out(std::vector<Entry>& entries);

/// Returns where the header ends, from a file's first 8 bytes. Throws InvalidInput if it cannot.
std::int64_t header_end(std::string_view size_field, std::int64_t file_bytes);

/// The inverse of lay_out. Throws InvalidInput unless the entries fill the rest of the file.
std::vector<Entry> parse_header(std::string_view start, std::int64_t file_bytes);

/// Returns all that comes before the first tensor.
std::string read_header(const File& file, std::int64_t file_bytes);

}  // namespace shardwise::checkpoint
