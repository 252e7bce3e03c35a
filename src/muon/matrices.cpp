#include "muon/matrices.h"

#include <algorithm>
#include <cmath>
#include <queue>
#include <utility>

#include "rules/optimizers/muon.h"
#include "shardwise/error.h"
#include "util/lists.h"
#include "util/text.h"

namespace shardwise::muon {
namespace {

/// Below about this size, starting a product takes longer than the product.
constexpr std::int64_t kElementsPerCall = 1 << 20;

/// A convolution's kernel is one matrix. Any other tensor is a stack of its last two dimensions.
bool is_one_matrix(std::size_t dimensions, const Settings& group) {
  const auto dims = static_cast<double>(dimensions);
  const bool is_kernel = dims >= 4 && dims <= group["flatten_up_to_dims"];
  return group["flatten"] == Muon::kByShape ? is_kernel : group.flag("flatten");
}

std::pair<std::int64_t, std::int64_t> sides_of(std::span<const std::int64_t> shape,
                                               const Settings& group) {
  if (is_one_matrix(shape.size(), group)) return {shape.front(), size_of(shape.subspan(1))};
  return {shape[shape.size() - 2], shape.back()};
}

double rate_factor(std::int64_t rows, std::int64_t columns, const Settings& group) {
  const double adjust = group["adjust_lr_fn"];
  if (adjust == Muon::kMatchRmsAdamW) {
    return 0.2 * std::sqrt(static_cast<double>(std::max(rows, columns)));
  }
  const double aspect = static_cast<double>(rows) / static_cast<double>(columns);
  return std::sqrt(adjust == Muon::kSpectralUnclamped ? aspect : std::max(1.0, aspect));
}

}  // namespace

double Matrix::flops() const {
  const auto n = static_cast<double>(std::min(rows, columns));
  const auto l = static_cast<double>(std::max(rows, columns));
  return static_cast<double>(count) * n * n *
         (in_gram_form ? 8 * l + 28 * n : steps * (4 * l + 2 * n));
}

void check_shape(std::string_view who, std::span<const std::int64_t> shape, const Settings& group) {
  if (!group.flag("use_muon")) return;
  const auto refuse = [&](const auto&... why) {
    throw InvalidInput(
        concat(who, " has shape ", shape_text({shape.begin(), shape.end()}), ", ", why...));
  };
  if (shape.size() < 2) refuse("but Muon needs a matrix; put it in a group with use_muon=False");
  const std::vector<std::int64_t> split = group.counts("split");
  const std::int64_t rows = sides_of(shape, group).first;
  const auto as_double = [](std::int64_t part) { return static_cast<double>(part); };
  if (const double sum = sum_over(split, as_double); !split.empty() && sum != as_double(rows)) {
    refuse("so its matrices have ", counted(rows, "row"), ", but its group's split adds up to ",
           exact_text(sum));
  }
}

TensorMatrices matrices_of(std::size_t tensor, std::span<const std::int64_t> shape,
                           const Settings& group) {
  const std::int64_t size = size_of(shape);
  if (size == 0) return {};
  const auto [rows, columns] = sides_of(shape, group);
  std::vector<std::int64_t> split = group.counts("split");
  if (split.empty()) split = {rows};

  Matrix matrix{.tensor = tensor,
                .columns = columns,
                .coefficients = {group["ns_coefficients[0]"], group["ns_coefficients[1]"],
                                 group["ns_coefficients[2]"]},
                .steps = static_cast<int>(group["ns_steps"]),
                .eps = group["eps"],
                .in_fp32 = group.flag("ns_fp32")};
  const double first = rate_factor(split.front(), columns, group);
  TensorMatrices result;
  result.rate_factor = static_cast<float>(
      group.flag("adjust_by_last_dims") ? rate_factor(shape[shape.size() - 2], shape.back(), group)
                                        : first);
  for (std::size_t part = 0; matrix.begin < size; matrix.begin += matrix.size(), ++part) {
    matrix.rows = split[part % split.size()];
    const std::int64_t left = std::min(size - matrix.begin, kElementsPerCall);
    if (split.size() == 1) matrix.count = std::max<std::int64_t>(1, left / (rows * columns));
    matrix.factor = rate_factor(matrix.rows, columns, group) / first;
    // The Gram form is the cheaper one from this aspect on.
    const auto [shorter, longer] = std::minmax(matrix.rows, matrix.columns);
    matrix.in_gram_form = group.flag("ns_gram") && 2 * longer > 3 * shorter;
    result.matrices.push_back(matrix);
  }
  return result;
}

bool are_whole_in_slices(const Split& split, const Settings& group) {
  const auto cuts_stack = [&](const SplitAxis& axis) {
    return axis.dim + 2 < std::ssize(split.shape);
  };
  return !is_one_matrix(split.shape.size(), group) && std::ranges::all_of(split.axes, cuts_stack);
}

std::vector<Batch> deal(std::vector<Matrix> matrices, int ranks, std::int64_t most_elements) {
  std::ranges::stable_sort(matrices, std::greater(), &Matrix::flops);
  using Load = std::pair<double, int>;
  std::priority_queue<Load, std::vector<Load>, std::greater<>> loads;
  for (int rank = 0; rank < ranks; ++rank) loads.emplace(0, rank);

  std::vector<Batch> batches;
  std::vector<std::int64_t> in_batch(ranks);
  for (const Matrix& matrix : matrices) {
    const auto [load, owner] = loads.top();
    loads.pop();
    loads.emplace(load + matrix.flops(), owner);
    const bool is_full = in_batch[owner] > 0 && in_batch[owner] + matrix.size() > most_elements;
    if (batches.empty() || is_full) {
      batches.emplace_back();
      std::ranges::fill(in_batch, 0);
    }
    batches.back().push_back({matrix, owner});
    in_batch[owner] += matrix.size();
  }
  return batches;
}

std::vector<double> work_by_rank(std::span<const Batch> batches, int ranks) {
  std::vector<double> work(ranks);
  for (const Batch& batch : batches) {
    for (const auto& [matrix, owner] : batch) work[owner] += matrix.flops();
  }
  return work;
}

}  // namespace shardwise::muon
