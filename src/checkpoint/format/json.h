// This reads JSON that is not trusted, and has a few helpers that write JSON.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace shardwise::checkpoint {

/// A value in a document. Each accessor throws InvalidInput, saying where in the document, unless
/// the value is of its kind and in its range.
///
/// It is a view of the text and builds no tree, which could take 35 times the text's memory.
class Json {
 public:
  /// `text` must outlive all values.
  static Json parse(std::string_view text);

  [[nodiscard]] bool has(std::string_view key) const;
  Json operator[](std::string_view key) const;
  void for_each_item(const std::function<void(const Json&)>& use) const;
  void for_each_member(const std::function<void(const std::string&, const Json&)>& use) const;

  /// The list may have at most `most` items.
  [[nodiscard]] std::vector<Json> items(std::size_t most) const;

  [[nodiscard]] std::string text() const;
  [[nodiscard]] bool flag() const;
  [[nodiscard]] std::int64_t integer(std::int64_t least, std::int64_t most) const;

  /// The list may be no longer than a shape can be.
  [[nodiscard]] std::vector<std::int64_t> integers(std::int64_t least, std::int64_t most) const;

  /// These read what json_bits and json_number write.
  [[nodiscard]] std::uint64_t bits() const;
  [[nodiscard]] double number() const;

  /// `why` completes a sentence about this value.
  [[noreturn]] void refuse(std::string_view why) const;

 private:
  Json(std::string_view document, std::string_view value) : document_(document), value_(value) {}

  std::string_view document_;
  std::string_view value_;
};

/// Throws InvalidInput unless `text` is UTF-8.
std::string json_text(std::string_view text);

/// Returns a string of 16 hexadecimal digits.
std::string json_bits(std::uint64_t bits);

/// Keeps every bit: what JSON has no number for is written by json_bits.
std::string json_number(double value);

std::string json_integers(const std::vector<std::int64_t>& values);

/// The values must be JSON already.
std::string json_list(const std::vector<std::string>& items, std::string_view separator = ",");
using JsonMembers = std::vector<std::pair<std::string, std::string>>;
std::string json_object(const JsonMembers& members, std::string_view separator = ",");

}  // namespace shardwise::checkpoint
