// Files that are damaged, or were made to mislead, are refused by name.
#include <gmock/gmock.h>
#include <sys/stat.h>

#include "checkpoint/checkpoint.h"
#include "checkpoint/format/bounds.h"
#include "checkpoint/format/json.h"
#include "checkpoint/format/safetensors.h"
#include "engine/core.h"
#include "engine/update/fused_updater.h"
#include "support/scratch_folder.h"
#include "support/thread_ranks.h"
#include "support/thrown.h"
#include "support/toy_model.h"
#include "util/digest.h"
#include "util/text.h"

namespace shardwise::test {
namespace {

using checkpoint::Path;
using ::testing::AllOf;
using ::testing::HasSubstr;

constexpr std::string_view kManifest = "manifest.json";
constexpr std::string_view kSecondPart = "save1-rank1.safetensors";

ToyTensors two_tensors() { return {{.name = "a", .size = 130}, {.name = "b", .size = 3}}; }

class CheckpointDamage : public ::testing::Test {
 protected:
  CheckpointDamage() {
    for_each_rank(2, [&](const Ranks& ranks) {
      const ToyModel model(two_tensors());
      Engine engine("lion", model.parameters(), {{}}, {.threads = 1}, ranks);
      model.backward(engine, 0);
      engine.step();
      engine.save(folder_.path(), "extra");
    });
  }

  [[nodiscard]] Path path(std::string_view name) const { return folder_.path() / name; }

  /// What a load throws, having changed no weight.
  std::string refusal() {
    std::string message = thrown<InvalidInput>([&] { engine_.load(folder_.path()); });
    EXPECT_EQ(bits_of(model_.weights()), start_) << message;
    return message;
  }

  /// Of the manifest with one edit and a checksum that fits.
  std::string refusal_after(std::string_view from, std::string_view to) {
    const std::string original = read_file(path(kManifest));
    std::string body = original.substr(original.find('\n') + 1);
    body.replace(body.find(from), from.size(), to);
    write_file(path(kManifest), checkpoint::sealed(body));
    std::string message = refusal();
    write_file(path(kManifest), original);
    return message;
  }

  ScratchFolder folder_;
  ToyModel model_{two_tensors(), 1};
  Bits start_ = bits_of(model_.weights());
  Engine engine_{"lion", model_.parameters(), {{}}, {.threads = 1}};
};

TEST_F(CheckpointDamage, AFlippedBitInAnyByteOfAnyFile) {
  for (const std::string_view name : {kManifest, kSecondPart, {"save1-rank0.safetensors"}}) {
    const std::string original = read_file(path(name));
    ASSERT_GT(original.size(), 100);
    for (std::size_t at = 0; at < original.size(); ++at) {
      std::string damaged = original;
      damaged[at] = static_cast<char>(damaged[at] ^ (1 << at % 8));
      write_file(path(name), damaged);
      ASSERT_THAT(refusal(), HasSubstr(name)) << "at byte " << at;
    }
    write_file(path(name), original);
  }
  EXPECT_EQ(engine_.load(folder_.path()), "extra");
}

TEST_F(CheckpointDamage, AFileThatIsShorterLongerMissingOrNoFile) {
  for (const std::string_view name : {kManifest, kSecondPart}) {
    const std::string original = read_file(path(name));
    for (const std::size_t size : {0UL, 7UL, 60UL, original.size() - 1, original.size() + 1}) {
      write_file(path(name), (original + " ").substr(0, size));
      EXPECT_THAT(refusal(), HasSubstr(name)) << size << " bytes";
    }
    std::filesystem::remove(path(name));
    EXPECT_THAT(refusal(), HasSubstr(name));
    ASSERT_EQ(::mkfifo(path(name).c_str(), 0600), 0);
    EXPECT_THAT(refusal(), AllOf(HasSubstr(name), HasSubstr("is not a regular file")));
    write_file(path(name), original);
  }
}

TEST_F(CheckpointDamage, ANewerFormat) {
  write_file(path(kManifest), R"({"format":"shardwise-checkpoint","version":3 and who knows)");
  EXPECT_THAT(refusal(), HasSubstr("manifest.json' is in format version 3"));
}

TEST_F(CheckpointDamage, AManifestBeyondTheLimitIsNotRead) {
  std::filesystem::resize_file(path(kManifest), checkpoint::kMaxManifestBytes + 1);
  EXPECT_THAT(refusal(), HasSubstr("is larger than the limit of 128.0 MiB"));
}

TEST_F(CheckpointDamage, AManifestThatLies) {
  struct Lie {
    std::string from;
    std::string to;
    std::string message;
  };
  const std::string part(kSecondPart);
  const std::string stripes = R"("shape":[3],"copies":1,"stripes":[[3,2,3,0]])";
  const auto with = [](std::string_view copies, std::string_view stripe) {
    return concat(R"("shape":[3],"copies":)", copies, R"(,"stripes":[[)", stripe, "]]");
  };
  const std::vector<Lie> lies = {
      {part, "../" + part, R"(["files"][1]["name"] must be a file in the checkpoint's own)"},
      {part, path(part).string(), "must be a file in the checkpoint's own folder"},
      {part, part + "\\u0000", "must be a file in the checkpoint's own folder"},
      {part, "save1-rank0.safetensors", "is listed twice"},
      {R"("bytes":)", R"("bytes":99999999999999)", "must be a whole number from 0 to"},
      {R"("bytes":)", R"("bytes":99999)", "is truncated"},
      {"[130]", "[4294967296,4294967296]", "is beyond the limit"},
      {"[130]", "[0,281474976710656,2]", "is beyond the limit"},
      {"[130]", "[-130]", "must be a whole number from 0 to"},
      {"[130]", "[1000000000000]", "ends at element 130"},
      {stripes, with("1", "3,9,3,0"), "must be a whole number from 0 to 2"},
      {stripes, with("1", "2,2,3,0"), "ends at element 2"},
      {stripes, with("1", "18446744073709551615,2,3,0"), "from 1 to 3"},
      {stripes, with("1", "3,2,0,0"), "must be a whole number from 1 to"},
      {stripes, with("1", "3,2,3"), "must be [size, rank list, chunk, skip]"},
      {stripes, with("2", "3,2,3,0"), "lacks ranks for some copies"},
      {stripes, with("1", "3,0,3,0"), "lacks 'weight/b' from element 0"},
      {stripes, R"("shape":[99999],"copies":1,"stripes":[[99999,2,3,0]])", "does not fit into"},
      {stripes, stripes + R"(,"split":[[1,2,1]])", "cannot be split along dimension 1"},
      {stripes, stripes + R"(,"split":[[0,512,512]])", "must be split into 1 to 65536 chunks"},
      {stripes, stripes + R"(,"split":[[0,2]])", "must be [dimension, size, split factor]"},
      {R"("rank_lists":[[0])", R"("rank_lists":[[7])", "lacks the file of rank 7"},
      {R"("rank_lists":[[0])", R"("rank_lists":[[])", "must not be empty"},
      {R"("pieces":)", R"("pieces":9999)", "is too small for its index"},
      {R"("pieces":)", R"("pieces":1,"was":)", "its index does not match its checksum"},
      {R"("float32")", R"("float33")", "no dtype 'float33'"},
      {R"("name":"b")", R"("name":"a")", "repeats the name 'a'"},
      {R"("group":0)", R"("group":1)", R"(["tensors"][0]["group"] must be)"},
      {R"("updates":1)", R"("updates":-1)", R"(["updates"] must be)"},
      {R"("exp_avg":1)", R"("exp_avg":2)", "lacks the array 'state/exp_avg/1/a'"},
      {R"("scale":1.0)", R"("scale":0)", "must be finite and above 0"},
      {R"("groups":[{)", R"("groups":[{"lr":-1)", "lr must be at least 0"},
      {R"("scalars":{})", R"("scalars":)" + std::string(100'000, '['), "nested more than 8 deep"},
      {R"("scalars":{},)", "", R"(lacks "scalars")"},
      {R"("scalars":{},)", ",", "is not valid JSON"},
  };
  for (const Lie& lie : lies) {
    EXPECT_THAT(refusal_after(lie.from, lie.to), HasSubstr(lie.message)) << lie.to.substr(0, 60);
  }
}

TEST_F(CheckpointDamage, AnIndexThatLies) {
  checkpoint::Manifest manifest = checkpoint::Reader(folder_.path()).manifest();
  checkpoint::Part& part = manifest.contents.files[1];
  const std::string original = read_file(path(kSecondPart));
  const std::size_t start = original.size() - checkpoint::index_bytes(part.pieces);
  std::vector<checkpoint::PieceRecord> records(part.pieces);
  original.copy(reinterpret_cast<char*>(records.data()), records.size() * sizeof records[0], start);

  const auto at = std::ranges::find(records, digest("weight/b"), &checkpoint::PieceRecord::array);
  const std::int64_t offset = at->offset;
  constexpr std::int64_t kMost = std::numeric_limits<std::int64_t>::max();
  const std::vector<std::array<std::int64_t, 3>> lies = {
      {-1, 4, offset}, {-kMost, 3, offset}, {1, 2, offset}, {0, 0, offset},
      {0, 4, offset},  {0, kMost, offset},  {0, 3, -1},     {0, 3, kMost},
  };
  for (const auto& [begin, size, place] : lies) {
    at->elements = {begin, size};
    at->offset = place;
    write_file(path(kSecondPart), original.substr(0, start) + make_index(records, part));
    write_file(path(kManifest), manifest_text(manifest));
    EXPECT_THAT(refusal(), HasSubstr("lacks 'weight/b' from element 0")) << begin << " " << size;
  }
}

TEST_F(CheckpointDamage, AManifestOfVersion1ThatLies) {
  const auto refusal_of = [&](std::string_view shape, std::string_view piece) {
    const std::string body = concat(
        R"("written_by":"","ranks":1,"stage":0,"optimizer":"","groups":[],"scalars":{},)",
        R"("loss_scale":{"scale":1,"credit":0,"clean_in_a_row":0,"skipped_in_a_row":0},)",
        R"("tensors":[],"files":[{"name":"save1-rank0.safetensors","bytes":99,"header_checksum":)",
        checkpoint::json_bits(0), R"(}],"arrays":{"a":{"dtype":"float32","shape":[)", shape,
        R"(],"pieces":[[)", piece, ",", checkpoint::json_bits(0), "]]}}}");
    return thrown<InvalidInput>([&] { checkpoint::parse_manifest(checkpoint::sealed(body, 1)); });
  };
  EXPECT_EQ(refusal_of("3", "0,0,3"), "nothing was thrown");
  EXPECT_THAT(refusal_of("3", "1,0,3"), HasSubstr("must be a whole number from 0 to 0"));
  EXPECT_THAT(refusal_of("3", "0,1,2"), HasSubstr("has a gap or an overlap at element 0"));
  EXPECT_THAT(refusal_of("3", "0,0,2"), HasSubstr("ends at element 2"));
  EXPECT_THAT(refusal_of("3", "0,0,18446744073709551615"), HasSubstr("from 1 to 3"));
  EXPECT_THAT(refusal_of("99", "0,0,99"), HasSubstr("does not fit into"));
}

TEST_F(CheckpointDamage, WhatOneRankFindsStopsAll) {
  // Before the second part's index is state that only the second of two ranks reads.
  const checkpoint::Part part = checkpoint::Reader(folder_.path()).manifest().contents.files[1];
  std::string bytes = read_file(path(kSecondPart));
  bytes[bytes.size() - checkpoint::index_bytes(part.pieces) - 1] ^= 1;
  write_file(path(kSecondPart), bytes);
  for_each_rank(2, [&](const Ranks& ranks) {
    const ToyModel model(two_tensors(), 1);
    Engine engine("lion", model.parameters(), {{}}, {.threads = 1}, ranks);
    EXPECT_THAT(thrown<InvalidInput>([&] { engine.load(folder_.path()); }),
                AllOf(HasSubstr("on rank 1: "), HasSubstr(kSecondPart), HasSubstr("exp_avg/0/a")));
    EXPECT_EQ(bits_of(model.weights()), start_);
  });
}

TEST_F(CheckpointDamage, AFileThatFailsAfterItWasVerifiedStopsTheEngineUntilALoadSucceeds) {
  const std::string original = read_file(path(kSecondPart));
  EngineCore engine(fused_updater("lion"), model_.parameters(), {{}}, {}, single_rank());
  const auto nothing = [](checkpoint::Reader&) { return ""; };
  const auto truncate = [&](checkpoint::Reader&) {
    std::filesystem::resize_file(path(kSecondPart), 0);
    return "";
  };
  EXPECT_THAT(thrown<Error>([&] {
                checkpoint::load(engine, folder_.path(), {}, {truncate, nothing});
              }),
              HasSubstr("after the checkpoint was verified"));
  EXPECT_THAT(thrown<Error>([&] { engine.step(1); }), HasSubstr("cannot go on"));
  write_file(path(kSecondPart), original);
  checkpoint::load(engine, folder_.path(), {}, {nothing, nothing});
  EXPECT_FALSE(engine.step(1).skipped);
}

std::string header_refusal(const std::string& json, std::int64_t data_bytes) {
  const std::int64_t size = std::ssize(json);
  const std::string start = std::string(reinterpret_cast<const char*>(&size), sizeof size) + json;
  return thrown<InvalidInput>(
      [&] { checkpoint::parse_header(start, std::ssize(start) + data_bytes); });
}

TEST(SafetensorsHeader, MustAccountForEveryByte) {
  const std::string a = R"("a":{"dtype":"F32","shape":[2],"data_offsets":[0,8]})";
  const std::string b = R"("b":{"dtype":"U8","shape":[4],"data_offsets":[4,8]})";
  EXPECT_EQ(header_refusal("{" + a + "}", 8), "nothing was thrown");
  EXPECT_THAT(header_refusal("{" + a + "}", 9), HasSubstr("do not reach its end"));
  EXPECT_THAT(header_refusal("{" + a + "}", 7), HasSubstr("cut short, within 'a'"));
  EXPECT_THAT(header_refusal("{" + a + "}", -1), HasSubstr("impossible size"));
  EXPECT_THAT(header_refusal("{" + a + "," + b + "}", 8), HasSubstr("'b' does not start where"));
  EXPECT_THAT(header_refusal(R"({"a":{"dtype":"F16","shape":[2],"data_offsets":[0,8]}})", 8),
              HasSubstr("do not fit its shape"));
}

}  // namespace
}  // namespace shardwise::test
