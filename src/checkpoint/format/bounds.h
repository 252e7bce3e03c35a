// A reader rejects files beyond these limits. docs/reference/checkpoint-format.md lists them too.
#pragma once

#include <cstddef>
#include <cstdint>

namespace shardwise::checkpoint {

inline constexpr std::int64_t kMaxManifestBytes = std::int64_t{128} << 20;
/// The safetensors format sets this limit.
inline constexpr std::int64_t kMaxHeaderBytes = 100'000'000;
inline constexpr int kMaxJsonDepth = 8;
/// Each group, setting, name and list of a manifest takes about 100 bytes of memory, however short
/// its text is. So a manifest may have this many, and one more for every so many of its bytes.
inline constexpr std::int64_t kFreeItems = 1 << 16;
inline constexpr std::int64_t kBytesPerItem = 32;

inline constexpr std::size_t kMaxDimensions = 64;
inline constexpr std::int64_t kMaxElements = std::int64_t{1} << 48;
inline constexpr std::int64_t kMaxFileBytes = std::int64_t{1} << 52;
/// A piece is checked as a whole, so this bounds a reader's buffer.
inline constexpr std::int64_t kMaxPieceBytes = std::int64_t{16} << 20;
inline constexpr std::int64_t kMaxPiecesInPart = std::int64_t{1} << 28;

inline constexpr std::int64_t kMaxRanks = 1 << 20;
inline constexpr std::int64_t kMaxCount = std::int64_t{1} << 53;

}  // namespace shardwise::checkpoint
