// What the host tells a GPU kernel. A batch of jobs travels as the kernel's argument, so a launch
// needs no copy and no memory that must outlive it.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <variant>

#include "backend/compact/encoding.h"
#include "backend/layer_norms.h"
#include "backend/norm_term.h"
#include "layout/block.h"
#include "rules/state_use.h"
#include "shardwise/tensor.h"

namespace shardwise::gpu {

/// A *team*, which CUDA calls a thread block, does one *chunk* of one job.
inline constexpr int kTeamSize = 256;
inline constexpr std::int64_t kChunkSize = 64 * kBlock;

/// Neighbouring elements that one thread loads with one instruction.
inline constexpr int kPackSize = 4;

/// A longer sum takes several launches.
inline constexpr int kMostTerms = 8;

struct Array {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
};

struct Extent {
  std::int64_t size = 0;
  /// Whether all of the job's arrays start on a multiple of a pack's size.
  bool aligned = false;
};

/// Copies bytes, or without `from` clears them. Its elements are 4-byte words, the last one short.
struct MoveJob {
  Extent extent;
  void* to = nullptr;
  const void* from = nullptr;
  std::int64_t bytes = 0;
};

struct ConvertJob {
  Extent extent;
  Array to;
  Array from;
};

struct ScaleJob {
  Extent extent;
  Array values;
  float factor = 1;
};

struct ClampJob {
  Extent extent;
  Array values;
  Bounds bounds;
};

struct RefreshJob {
  Extent extent;
  Array master;
  Array weight;
};

template <class Term>
struct SumJobOf {
  Extent extent;
  Array total;
  std::array<Term, kMostTerms> terms = {};
  int count = 0;
  bool restart = false;
};
using SumJob = SumJobOf<Array>;

/// Here and below, `squares` points to the words of an ExactSum, to which teams add atomically.
struct SquaresJob {
  Extent extent;
  Array values;
  void* squares = nullptr;
};

struct TermsJob {
  Extent extent;
  Array values;
  NormTerm term;
  void* squares = nullptr;
};

struct KeyJob {
  Extent extent;
  Array values;
  NormTerm term;
  std::uint32_t* largest = nullptr;
};

/// This is Signs in words, because only whole words can be changed atomically.
struct SignWords {
  std::uint32_t* words = nullptr;
  std::int64_t first = 0;
  float scale = 0;
};

struct QuantizeJob {
  Extent extent;
  Array values;
  SignWords into;
};

struct SignSumJob {
  Extent extent;
  Array total;
  std::array<SignWords, kMostTerms> terms = {};
  int count = 0;
  bool restart = false;
  /// This is null except in the launch with the last terms.
  void* squares = nullptr;
};

struct Int8Arrays {
  std::int8_t* codes = nullptr;
  std::uint16_t* scales = nullptr;
};

struct Int8EncodeJob {
  Extent extent;
  Array values;
  Array errors;
  Int8Arrays into;
};

using Int8SumJob = SumJobOf<Int8Arrays>;

/// This mirrors UpdateSpan. Arrays that the rule does not touch are null.
struct RuleJob {
  Extent extent = {};
  Array weight;
  Array gradient;
  float* master = nullptr;
  std::array<float*, kMaxState> state = {};
  float gradient_scale = 1;
  LayerNorms* norms = nullptr;
  /// The largest candidate goes here.
  float* largest = nullptr;
  /// An object of the type that the launch names.
  alignas(AnyRule) std::array<std::byte, std::max(sizeof(AnyRule), sizeof(AnyPass))> rule = {};
};

/// One kernel runs all rules on compact arrays, so the codec is compiled once.
struct CompactJob : RuleJob {
  CompactArrays compact = {};
  /// The rule has this place in AnyRule.
  int rule_index = 0;
  /// It changes the fp32 arrays that have these bits.
  std::uint32_t written = 0;
  /// The first group of elements has this number in its tensor.
  std::uint32_t first_group = 0;
};

struct CompactMeasureJob : CompactJob {};
struct CompactApplyJob : CompactJob {};

template <class Job>
struct Batch {
  /// Every CUDA version takes this much as a kernel's arguments.
  static constexpr std::size_t kMostBytes = 4096;
  static constexpr int kCapacity = (kMostBytes - 16) / (sizeof(Job) + sizeof(std::uint32_t));

  int count = 0;
  /// The chunks of each job and of all before it.
  std::array<std::uint32_t, kCapacity> chunk_ends = {};
  std::array<Job, kCapacity> jobs = {};

  [[nodiscard]] std::uint32_t chunks() const { return count == 0 ? 0 : chunk_ends[count - 1]; }

  void push(const Job& job) {
    static_assert(sizeof(Batch) <= kMostBytes && std::is_trivially_copyable_v<Batch>);
    chunk_ends[count] = chunks() + (job.extent.size + kChunkSize - 1) / kChunkSize;
    jobs[count++] = job;
  }
};

struct RuleBatch {
  Batch<RuleJob> batch;
  /// Any rule of the type that all the jobs have. It need not outlive the call that launches it.
  RuleOrPass example;
  Phase phase;
};

using Launch =
    std::variant<Batch<MoveJob>, Batch<ConvertJob>, Batch<ScaleJob>, Batch<ClampJob>,
                 Batch<RefreshJob>, Batch<SumJob>, Batch<SquaresJob>, Batch<TermsJob>,
                 Batch<KeyJob>, Batch<QuantizeJob>, Batch<SignSumJob>, Batch<CompactMeasureJob>,
                 Batch<CompactApplyJob>, Batch<Int8EncodeJob>, Batch<Int8SumJob>, RuleBatch>;

}  // namespace shardwise::gpu
