#include "util/digest.h"

#include <string>

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace shardwise {

std::uint64_t digest(std::string_view text, std::uint64_t before) {
  return XXH3_64bits_withSeed(text.data(), text.size(), before);
}

std::uint64_t digest_of_flags(const std::vector<bool>& flags) {
  return digest(std::string(flags.begin(), flags.end()));
}

std::uint64_t digest_of_bytes(const TensorView& host) {
  return digest({static_cast<const char*>(host.data), static_cast<std::size_t>(host.bytes())});
}

}  // namespace shardwise
