#pragma once

#include <cstdint>
#include <filesystem>
#include <sstream>
#include <string>
#include <string_view>
#include <vector>

#include "shardwise/tensor.h"

namespace shardwise {

template <class... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

template <class Items>
std::string join(const Items& items, std::string_view separator = ", ") {
  std::ostringstream text;
  std::string_view before;
  for (const auto& item : items) {
    text << before << item;
    before = separator;
  }
  return text.str();
}

/// Returns the shortest text that reads back as the same number.
std::string exact_text(double value);

/// Returns "1 rank" or "3 ranks", for example.
std::string counted(std::int64_t count, std::string_view noun);

/// Returns "rank 1" or "ranks 1, 2", for example.
template <class Items>
std::string listed(std::string_view noun, const Items& items) {
  return concat(noun, items.size() == 1 ? " " : "s ", join(items));
}

/// Returns "512 B" or "1.5 MiB", for example.
std::string bytes_text(std::int64_t bytes);

std::string shape_text(const std::vector<std::int64_t>& shape);

std::string_view dtype_name(DType dtype);

/// Returns the path as valid UTF-8, with any other byte escaped like \xff.
std::string path_text(const std::filesystem::path& path);

inline std::string in_quotes(const std::filesystem::path& path) {
  return concat("'", path_text(path), "'");
}

}  // namespace shardwise
