#pragma once

#include <filesystem>
#include <string>

namespace shardwise {

/// A path for people. It is always UTF-8: other bytes are written as \xff is.
std::string path_text(const std::filesystem::path& path);

/// 'path', for messages.
std::string in_quotes(const std::filesystem::path& path);

}  // namespace shardwise
