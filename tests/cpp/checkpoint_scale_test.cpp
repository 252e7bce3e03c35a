// Llama 3.1 405B under Adam, in bf16 at stage 3 on 1,024 ranks: 5.2 TiB, of which only the values
// are left out. They are holes in sparse files, and so zeros.
#include <gmock/gmock.h>

#include <fstream>
#include <numeric>

#include "checkpoint/format/folder.h"
#include "checkpoint/format/part_layout.h"
#include "checkpoint/pipeline.h"
#include "checkpoint/reader.h"
#include "support/scratch_folder.h"
#include "support/thrown.h"
#include "util/digest.h"
#include "util/text.h"

namespace shardwise::checkpoint {
namespace {

using ::testing::HasSubstr;

constexpr int kRanks = 1024;
constexpr std::array<std::string_view, 3> kState = {"master", "exp_avg", "exp_avg_sq"};

class Llama {
 public:
  explicit Llama(std::int64_t width = 16384) {
    constexpr std::int64_t kVocabulary = 128256;
    const std::int64_t hidden = width * 13 / 4;
    add(0, "model.embed_tokens.weight", {kVocabulary, width});
    for (int layer = 0; layer < 126; ++layer) {
      const auto in_layer = [&](std::string_view name, const Shape& shape) {
        add(layer + 1, concat("model.layers.", layer, ".", name, ".weight"), shape);
      };
      in_layer("self_attn.q_proj", {width, width});
      in_layer("self_attn.k_proj", {width / 16, width});
      in_layer("self_attn.v_proj", {width / 16, width});
      in_layer("self_attn.o_proj", {width, width});
      in_layer("mlp.gate_proj", {hidden, width});
      in_layer("mlp.up_proj", {hidden, width});
      in_layer("mlp.down_proj", {width, hidden});
      in_layer("input_layernorm", {width});
      in_layer("post_attention_layernorm", {width});
    }
    add(0, "model.norm.weight", {width});
    add(0, "lm_head.weight", {kVocabulary, width});
  }

  /// As the engine lays them out: by unit, in the order of the backward pass.
  [[nodiscard]] std::vector<Bucket> buckets(int ranks) const {
    std::vector<Bucket> all;
    for (const auto& [unit, tensors] : units_) {
      const std::vector<TensorExtent> backward(tensors.rbegin(), tensors.rend());
      std::ranges::move(plan_buckets(backward, ranks, default_bucket_size(ranks)),
                        std::back_inserter(all));
    }
    return all;
  }

  [[nodiscard]] Arrays arrays(int ranks) const {
    std::vector<int> all(ranks);
    std::iota(all.begin(), all.end(), 0);
    Arrays arrays;
    for (const auto& [tensor, stripes] :
         stripes_of(buckets(ranks), std::make_shared<const std::vector<int>>(all))) {
      for (const std::string& key : keys_[tensor]) {
        const DType dtype = key.starts_with("weight/") ? DType::kBFloat16 : DType::kFloat32;
        arrays[key] = {&ElementType::of(dtype), shapes_[tensor], stripes};
      }
    }
    return arrays;
  }

  /// All that the rank holds.
  [[nodiscard]] std::vector<checkpoint::Run> runs(const std::vector<Bucket>& buckets, int rank,
                                                  int ranks) const {
    std::vector<checkpoint::Run> runs;
    for (const Bucket& bucket : buckets) {
      for (const Segment& s : bucket.segments_in(bucket.share(rank, ranks))) {
        for (const std::string& key : keys_[s.tensor]) runs.push_back({key, {s.begin, s.size()}});
      }
    }
    return runs;
  }

  Manifest manifest = {.written_by = "a test",
                       .ranks = kRanks,
                       .stage = 3,
                       .optimizer = "adamw",
                       .groups = {{}},
                       .guard = {},
                       .scalars = {},
                       .tensors = {},
                       .contents = {}};
  std::int64_t parameters = 0;

 private:
  void add(int unit, const std::string& name, const Shape& shape) {
    units_[unit].push_back({shapes_.size(), element_count(shape), DTypes::of(DType::kBFloat16)});
    shapes_.push_back(shape);
    parameters += element_count(shape);
    SavedTensor& tensor = manifest.tensors.emplace_back(SavedTensor{name, {name}, 0, true, {}, {}});
    keys_.push_back({weight_key(name)});
    for (const std::string_view array : kState) {
      tensor.state.emplace(array, 1);
      keys_.back().push_back(state_key(name, array, 0));
    }
  }

  std::map<int, std::vector<TensorExtent>> units_;
  std::vector<Shape> shapes_;
  std::vector<std::vector<std::string>> keys_;
};

/// Returns the rank's message to rank 0.
std::string write_sparse(const Path& path, PartLayout layout) {
  std::map<std::int64_t, std::uint64_t> of_zeros;
  for (PartLayout::Slot& slot : layout.slots()) {
    if (!of_zeros.contains(slot.bytes)) of_zeros[slot.bytes] = digest(std::string(slot.bytes, 0));
    slot.record.checksum = of_zeros[slot.bytes];
  }
  const std::string index = layout.index();
  ::testing::Test::RecordProperty("header_bytes", std::to_string(layout.header().size()));
  std::ofstream file(path, std::ios::binary);
  file << layout.header();
  file.seekp(layout.bytes() - std::ssize(index)) << index;
  return contents_text(layout.share());
}

// The other ranks' files have no header and no index, so a reader that looked at one would fail.
TEST(CheckpointScale, Llama405BOn1024Ranks) {
  const auto is_written = [](int rank) { return rank == 0 || rank % 512 == 511; };
  Llama llama;
  ASSERT_EQ(llama.parameters, 405'853'388'800);
  const std::vector<Bucket> buckets = llama.buckets(kRanks);
  const Arrays arrays = llama.arrays(kRanks);
  const test::ScratchFolder folder;
  Replacement replacement(folder.path());
  Contents& whole = llama.manifest.contents;
  for (int rank = 0; rank < kRanks; ++rank) {
    const std::string name = part_name(1, rank);
    if (is_written(rank)) {
      const std::string share = write_sparse(
          folder.path() / name, {name, rank, arrays, llama.runs(buckets, rank, kRanks)});
      EXPECT_TRUE(rank == 0 || share.size() < 200) << share.size();
      append(whole, parse_contents(share));
    } else {
      Part& part = whole.files.emplace_back(whole.files.front());
      part.name = name;
      test::write_file(folder.path() / name, "");
      std::filesystem::resize_file(folder.path() / name, part.bytes);
    }
  }
  replacement.propose(llama.manifest);
  replacement.commit();

  Reader reader(folder.path());
  EXPECT_LT(reader.manifest_text().size(), 1'500'000);
  RecordProperty("manifest_bytes", std::to_string(reader.manifest_text().size()));
  RecordProperty("pieces_in_a_part", std::to_string(whole.files.front().pieces));
  reader.verify_headers(1023, kRanks);

  // Of the slices of a loading rank that lie in the written files, a sample is read, since
  // their zeros are what takes time.
  const auto slices_at_hand = [&](int rank, int ranks) {
    std::vector<checkpoint::Run> runs = llama.runs(llama.buckets(ranks), rank, ranks);
    std::erase_if(runs, [&](const checkpoint::Run& run) {
      const auto [begin, size] = run.elements;
      const FoundArray array = find_array(arrays, run.key);
      return !is_written(array.rank_with(begin)) || !is_written(array.rank_with(begin + size - 1));
    });
    for (std::size_t i = 0; i < runs.size(); i += runs.size() / 500 + 1) {
      std::int64_t bytes = 0;
      reader.read(runs[i].key, runs[i].elements,
                  [&](std::int64_t, std::string_view some) { bytes += std::ssize(some); });
      EXPECT_EQ(bytes, runs[i].elements.size * reader.array(runs[i].key).type->bytes);
    }
    return runs.size();
  };
  EXPECT_EQ(slices_at_hand(1023, kRanks), llama.runs(buckets, 1023, kRanks).size());
  // On half as many ranks, two files have all but the slices of each unit's short last bucket.
  EXPECT_GT(slices_at_hand(511, 512), 95'000);
  EXPECT_GT(slices_at_hand(0, 1023), 100);
}

TEST(CheckpointScale, StripesGrowWithNeitherParametersNorRanks) {
  for (const std::int64_t width : {2048, 16384}) {
    for (const int ranks : {8, 1000, 4096}) {
      for (const auto& [key, array] : Llama(width).arrays(ranks)) {
        ASSERT_LE(array.stripes.size(), 2) << key << " on " << ranks;
      }
    }
  }
}

TEST(CheckpointScale, StripesGiveEveryRankOf1024ItsSlices) {
  const std::vector<Bucket> buckets = Llama().buckets(kRanks);
  std::vector<int> ranks(kRanks);
  std::iota(ranks.rbegin(), ranks.rend(), 0);
  const auto stripes = stripes_of(buckets, std::make_shared<const std::vector<int>>(ranks));
  std::int64_t wrong = 0;
  for (std::size_t i = 0; i < buckets.size(); i += 7) {
    for (int position = 0; position < kRanks; ++position) {
      for (const Segment& s : buckets[i].segments_in(buckets[i].share(position, kRanks))) {
        for (const std::int64_t element : {s.begin, s.end - 1}) {
          wrong += rank_with(stripes.at(s.tensor), {}, element) != ranks[position] ? 1 : 0;
        }
      }
    }
  }
  EXPECT_EQ(wrong, 0);
}

TEST(CheckpointScale, ARankThatLacksOrAddsElementsIsRefused) {
  const Llama llama(256);
  const std::vector<Bucket> buckets = llama.buckets(8);
  const auto refusal = [&](const std::vector<checkpoint::Run>& runs) {
    return test::thrown<Error>([&] { PartLayout("part", 3, llama.arrays(8), runs); });
  };
  std::vector<checkpoint::Run> runs = llama.runs(buckets, 3, 8);
  EXPECT_EQ(refusal(runs), "nothing was thrown");
  runs.pop_back();
  EXPECT_THAT(refusal(runs), HasSubstr("rank 3 holds other elements of 'state/exp_avg_sq/0/"));
  EXPECT_THAT(refusal(llama.runs(buckets, 4, 8)), HasSubstr("rank 3 holds other elements"));
}

}  // namespace
}  // namespace shardwise::checkpoint
