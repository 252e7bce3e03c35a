#include "checkpoint/format/json.h"

#include <algorithm>
#include <bit>
#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>

#include "checkpoint/format/bounds.h"
#include "shardwise/error.h"
#include "util/lists.h"
#include "util/text.h"

namespace shardwise::checkpoint {
namespace {

constexpr std::size_t kHexDigits = 16;

constexpr std::string_view kBlanks = " \t\n\r";

/// This runs before parsing, so that neither this file nor the parser recurses deeply.
void check_depth(std::string_view text) {
  std::int64_t depth = 0;
  bool in_string = false;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const char letter = text[i];
    if (letter == '"') {
      in_string = !in_string;
    } else if (in_string) {
      if (letter == '\\') ++i;
    } else if (letter == ']' || letter == '}') {
      --depth;
    } else if ((letter == '[' || letter == '{') && ++depth > kMaxJsonDepth) {
      throw InvalidInput(concat("its JSON is nested more than ", kMaxJsonDepth, " deep"));
    }
  }
}

/// Takes the next key or value from the front of valid JSON, or nothing at a closing bracket.
std::string_view take_value(std::string_view& text) {
  text.remove_prefix(std::min(text.find_first_not_of(" \t\n\r,:"), text.size()));
  std::size_t end = 0;
  for (int depth = 0; end < text.size(); ++end) {
    const char letter = text[end];
    if (letter == '"') {
      for (++end; end < text.size() && text[end] != '"'; ++end) end += text[end] == '\\' ? 1 : 0;
    } else if (letter == '[' || letter == '{') {
      ++depth;
    } else if (letter == ']' || letter == '}') {
      if (depth-- == 0) break;
    } else if (depth == 0 && (letter == ',' || letter == ':' || letter == '\0')) {
      break;
    }
  }
  const std::string_view value = text.substr(0, end);
  text.remove_prefix(value.size());
  return value.substr(0, value.find_last_not_of(kBlanks) + 1);
}

/// Shows `visit` the key, if it has one, and the text of each child, until it returns true.
template <class Visit>
void search(std::string_view container, const Visit& visit) {
  for (std::string_view left = container.substr(1);;) {
    const std::string_view key = container.starts_with('{') ? take_value(left) : "";
    const std::string_view value = take_value(left);
    if (value.empty() || visit(key, value)) return;
  }
}

std::string unquoted(std::string_view string) {
  if (string.find('\\') == std::string_view::npos) {
    return std::string(string.substr(1, string.size() - 2));
  }
  return nlohmann::json::parse(string).get<std::string>();
}

/// Only an error needs this path, so reading a sound document pays nothing for it.
std::string route(std::string_view from, std::string_view to) {
  std::string steps;
  std::int64_t position = -1;
  if (from.data() == to.data()) return steps;
  search(from, [&](std::string_view key, std::string_view value) {
    ++position;
    if (to.data() >= value.data() + value.size()) return false;
    steps = concat("[", key.empty() ? std::to_string(position) : key, "]", route(value, to));
    return true;
  });
  return steps;
}

}  // namespace

Json Json::parse(std::string_view text) {
  check_depth(text);
  if (!nlohmann::json::accept(text)) throw InvalidInput("it is not valid JSON");
  const std::string_view document = take_value(text);
  return {document, document};
}

void Json::refuse(std::string_view why) const {
  const std::string where = route(document_, value_);
  throw InvalidInput(concat(where.empty() ? "it" : where, " ", why));
}

bool Json::has(std::string_view key) const {
  bool found = false;
  for_each_member([&](const std::string& name, const Json&) { found |= name == key; });
  return found;
}

Json Json::operator[](std::string_view key) const {
  if (!value_.starts_with('{')) refuse("must be an object");
  std::string_view found;
  search(value_, [&](std::string_view name, std::string_view value) {
    if (unquoted(name) == key) found = value;
    return !found.empty();
  });
  if (found.empty()) refuse(concat("lacks \"", key, "\""));
  return {document_, found};
}

void Json::for_each_item(const std::function<void(const Json&)>& use) const {
  if (!value_.starts_with('[')) refuse("must be a list");
  search(value_, [&](std::string_view /*key*/, std::string_view value) {
    use({document_, value});
    return false;
  });
}

void Json::for_each_member(const std::function<void(const std::string&, const Json&)>& use) const {
  if (!value_.starts_with('{')) refuse("must be an object");
  search(value_, [&](std::string_view key, std::string_view value) {
    use(unquoted(key), {document_, value});
    return false;
  });
}

std::vector<Json> Json::items(std::size_t most) const {
  std::vector<Json> all;
  for_each_item([&](const Json& item) {
    if (all.size() == most) refuse(concat("has more than ", most, " items"));
    all.push_back(item);
  });
  return all;
}

std::string Json::text() const {
  if (!value_.starts_with('"')) refuse("must be a string");
  return unquoted(value_);
}

bool Json::flag() const {
  if (value_ != "true" && value_ != "false") refuse("must be true or false");
  return value_ == "true";
}

std::int64_t Json::integer(std::int64_t least, std::int64_t most) const {
  const char* end = value_.data() + value_.size();
  std::int64_t value = 0;
  const auto [stop, error] = std::from_chars(value_.data(), end, value);
  if (error == std::errc() && stop == end && value >= least && value <= most) return value;
  refuse(concat("must be a whole number from ", least, " to ", most));
}

std::vector<std::int64_t> Json::integers(std::int64_t least, std::int64_t most) const {
  return mapped(items(kMaxDimensions), [&](const Json& item) { return item.integer(least, most); });
}

std::uint64_t Json::bits() const {
  const std::string digits = text();
  const char* end = digits.data() + digits.size();
  std::uint64_t value = 0;
  if (digits.size() != kHexDigits || std::from_chars(digits.data(), end, value, 16).ptr != end) {
    refuse("must be 16 hexadecimal digits");
  }
  return value;
}

double Json::number() const {
  if (value_.starts_with('"')) return std::bit_cast<double>(bits());
  if (value_.find_first_of("-0123456789") != 0) refuse("must be a number");
  return nlohmann::json::parse(value_).get<double>();
}

std::string json_text(std::string_view text) {
  const nlohmann::json value(text);
  try {
    return value.dump();
  } catch (const nlohmann::json::type_error&) {
    const auto lenient = nlohmann::json::error_handler_t::replace;
    throw InvalidInput(concat("the name ", value.dump(-1, ' ', false, lenient), " is not UTF-8"));
  }
}

std::string json_bits(std::uint64_t bits) {
  std::string text(kHexDigits + 2, '"');
  for (std::size_t i = kHexDigits; i > 0; --i, bits /= 16) text[i] = "0123456789abcdef"[bits % 16];
  return text;
}

std::string json_number(double value) {
  if (!std::isfinite(value)) return json_bits(std::bit_cast<std::uint64_t>(value));
  return nlohmann::json(value).dump();
}

std::string json_integers(const std::vector<std::int64_t>& values) {
  return nlohmann::json(values).dump();
}

std::string json_list(const std::vector<std::string>& items, std::string_view separator) {
  return concat("[", join(items, separator), "]");
}

std::string json_object(const JsonMembers& members, std::string_view separator) {
  const auto text_of = [](const auto& member) {
    return json_text(member.first) + ":" + member.second;
  };
  return concat("{", join(mapped(members, text_of), separator), "}");
}

}  // namespace shardwise::checkpoint
