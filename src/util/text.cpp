#include "util/text.h"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <iomanip>

namespace shardwise {
namespace {

/// Returns the length of the UTF-8 character that `text` starts with, or 0 if it is malformed.
std::size_t character_length(std::string_view text) {
  const auto first = static_cast<unsigned char>(text[0]);
  const std::size_t length = std::countl_one(first);
  if (length == 0) return 1;
  if (length == 1 || length > 4 || length > text.size()) return 0;
  int code = first & (0x7f >> length);
  for (const char byte : text.substr(1, length - 1)) {
    if ((byte & 0xc0) != 0x80) return 0;
    code = code << 6 | (byte & 0x3f);
  }
  // UTF-8 forbids surrogates, and any code that would fit in fewer bytes.
  constexpr std::array kLeast = {0x80, 0x800, 0x10000};
  const bool is_surrogate = code >= 0xd800 && code <= 0xdfff;
  return code >= kLeast[length - 2] && code <= 0x10ffff && !is_surrogate ? length : 0;
}

}  // namespace

std::string exact_text(double value) {
  std::array<char, 32> digits{};
  return {digits.data(), std::to_chars(digits.begin(), digits.end(), value).ptr};
}

std::string counted(std::int64_t count, std::string_view noun) {
  return concat(count, " ", noun, count == 1 ? "" : "s");
}

std::string bytes_text(std::int64_t bytes) {
  constexpr std::array kUnits = {"B", "KiB", "MiB", "GiB", "TiB"};
  auto amount = static_cast<double>(bytes);
  std::size_t unit = 0;
  for (; amount >= 1024 && unit + 1 < kUnits.size(); ++unit) amount /= 1024;
  return concat(std::fixed, std::setprecision(unit == 0 ? 0 : 1), amount, " ", kUnits[unit]);
}

std::string shape_text(const std::vector<std::int64_t>& shape) {
  return concat("[", join(shape), "]");
}

std::string_view dtype_name(DType dtype) {
  constexpr std::array<std::string_view, 4> kNames = {"fp32", "bf16", "fp16", "bytes"};
  return kNames.at(static_cast<std::size_t>(dtype));
}

std::string path_text(const std::filesystem::path& path) {
  std::string text;
  for (std::string_view left = path.native(); !left.empty();) {
    const std::size_t length = character_length(left);
    text += length > 0 ? left.substr(0, length) : concat("\\x", std::hex, left[0] & 0xff);
    left.remove_prefix(std::max<std::size_t>(length, 1));
  }
  return text;
}

}  // namespace shardwise
