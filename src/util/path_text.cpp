#include "util/path_text.h"

#include <algorithm>
#include <array>
#include <string_view>

namespace shardwise {
namespace {

/// A row of the Unicode standard's table of well-formed UTF-8.
struct Sequence {
  int least_first;
  int most_first;
  int least_second;
  int most_second;
  std::size_t length;
};

constexpr auto kSequences = std::to_array<Sequence>({
    {0xc2, 0xdf, 0x80, 0xbf, 2},
    {0xe0, 0xe0, 0xa0, 0xbf, 3},
    {0xe1, 0xec, 0x80, 0xbf, 3},
    {0xed, 0xed, 0x80, 0x9f, 3},
    {0xee, 0xef, 0x80, 0xbf, 3},
    {0xf0, 0xf0, 0x90, 0xbf, 4},
    {0xf1, 0xf3, 0x80, 0xbf, 4},
    {0xf4, 0xf4, 0x80, 0x8f, 4},
});

bool is_within(unsigned char byte, int least, int most) { return byte >= least && byte <= most; }

/// Of the character that `text` starts with, or 0 if it starts with none.
std::size_t character_length(std::string_view text) {
  if (is_within(text[0], 0, 0x7f)) return 1;
  const auto continues = [](char byte) { return is_within(byte, 0x80, 0xbf); };
  for (const Sequence& s : kSequences) {
    if (text.size() >= s.length && is_within(text[0], s.least_first, s.most_first) &&
        is_within(text[1], s.least_second, s.most_second) &&
        std::ranges::all_of(text.substr(2, s.length - 2), continues)) {
      return s.length;
    }
  }
  return 0;
}

}  // namespace

std::string path_text(const std::filesystem::path& path) {
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string text;
  for (std::string_view left = path.native(); !left.empty();) {
    const std::size_t length = character_length(left);
    const auto byte = static_cast<unsigned char>(left[0]);
    text += length > 0 ? std::string(left.substr(0, length))
                       : std::string{'\\', 'x', kDigits[byte / 16], kDigits[byte % 16]};
    left.remove_prefix(std::max<std::size_t>(length, 1));
  }
  return text;
}

std::string in_quotes(const std::filesystem::path& path) { return "'" + path_text(path) + "'"; }

}  // namespace shardwise
