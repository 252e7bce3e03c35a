#include "checkpoint/pipeline.h"

#include <map>
#include <memory>

#include "checkpoint/reader.h"
#include "shardwise/error.h"
#include "util/lists.h"
#include "util/text.h"

namespace shardwise::checkpoint {
namespace {

bool have_same_values(Reader& a, Reader& b, std::string_view key) {
  return a.array(key).type == b.array(key).type && a.array(key).shape == b.array(key).shape &&
         a.checksums(key) == b.checksums(key);
}

}  // namespace

void append(Contents& all, Contents share) {
  all.arrays.merge(share.arrays);
  extend(all.files, share.files);
}

Manifest join_pp_stages(const Path& folder, const std::vector<std::string>& texts) {
  std::vector<std::unique_ptr<Reader>> readers;
  std::map<std::string_view, Reader*> first_with;
  Manifest all = parse_manifest(texts.front());
  all.tensors.clear();
  all.contents = {};
  for (const std::string& text : texts) {
    Reader& reader = *readers.emplace_back(std::make_unique<Reader>(folder, text));
    const Manifest& own = reader.manifest();
    for (const SavedTensor& tensor : own.tensors) {
      const auto [first, is_new] = first_with.try_emplace(tensor.name, &reader);
      if (is_new) {
        all.tensors.push_back(tensor);
      } else if (!have_same_values(*first->second, reader, weight_key(tensor.name))) {
        throw InvalidInput(concat("two pipeline stages have different tensors named '", tensor.name,
                                  "'; give them names of their own"));
      }
    }
    all.left_out.insert(own.left_out.begin(), own.left_out.end());
    append(all.contents, own.contents);
    all.scalars.insert(own.scalars.begin(), own.scalars.end());
  }
  return all;
}

}  // namespace shardwise::checkpoint
