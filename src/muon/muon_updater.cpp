#include "muon/muon_updater.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <utility>

#include "engine/update/fused_updater.h"
#include "muon/owner_exchange.h"
#include "util/errors.h"
#include "util/lists.h"
#include "util/text.h"

namespace shardwise::muon {
namespace {

const RuleKind& kind() { return RuleKind::named(Muon::kName); }

/// Directions are kept and sent in bf16, unless one of them is iterated in fp32.
DType dtype_for(bool in_fp32) { return in_fp32 ? DType::kFloat32 : DType::kBFloat16; }

class MuonUpdater final : public FusedUpdater {
 public:
  MuonUpdater(EngineContext& context, std::size_t optimizer, Orthogonalize orthogonalize)
      : FusedUpdater(context, kind(), optimizer), orthogonalize_(std::move(orthogonalize)) {}

  [[nodiscard]] std::vector<std::string> check(
      std::span<const Hyperparameters> groups) const override {
    const std::vector<Settings> wanted = kind().resolve(groups);
    for (std::size_t group = 0; group < std::min(wanted.size(), settings().size()); ++group) {
      if (wanted[group].flag("use_muon") == settings()[group].flag("use_muon")) continue;
      throw InvalidInput(concat("muon, parameter group ", group, ": use_muon cannot change once ",
                                "the optimizer is sharded, since the two rules share no state"));
    }
    const TensorTable& table = context().table;
    for (const std::size_t tensor : where(own(std::vector<bool>(table.size(), true)))) {
      const std::size_t group = table.group_in_optimizer(tensor);
      if (group >= wanted.size()) continue;
      check_shape(concat("'", table[tensor].name, "'"), table.whole_shape(tensor), wanted[group]);
    }
    return settings_signature(Muon::kName, wanted);
  }

  [[nodiscard]] std::vector<int> state_kinds(
      std::span<const Hyperparameters> groups) const override {
    return mapped(kind().resolve(groups),
                  [](const Settings& s) { return static_cast<int>(s.flag("use_muon")); });
  }

  [[nodiscard]] std::string describe() const override {
    const std::vector<bool> placed = own(context().table.placed());
    const std::vector<bool> chosen = for_muon(placed);
    std::vector<bool> others = placed;
    for (const std::size_t tensor : where(chosen)) others[tensor] = false;
    return concat(FusedUpdater::describe(), "\nMuon has ", share_text(chosen), ", and AdamW ",
                  share_text(others), owners_text(chosen));
  }

 private:
  using MatricesByOwners = std::map<Owners, std::vector<Matrix>>;

  Directions find_directions(const ReducedGradient& gradient, const std::vector<bool>& present,
                             const RuleStep& step) override {
    const TensorTable& table = context().table;
    const std::vector<bool> chosen = for_muon(present);
    Directions directions{std::vector<TensorView>(table.buckets().size()), {}};
    const MatricesByOwners matrices = matrices_in(chosen, directions.scales);
    // This rank's own matrices cannot tell, since it may hold none of some tensor's.
    const auto is_in_fp32 = [&](std::size_t tensor) { return group_of(tensor).flag("ns_fp32"); };
    const DType dtype = dtype_for(std::ranges::any_of(where(chosen), is_in_fp32));

    std::map<const AnyRule*, AnyRule> first_passes;
    for (const std::size_t tensor : where(chosen)) {
      const AnyRule* rule = step.rule(tensor);
      first_passes.emplace(rule, std::get<Muon>(*rule).first_pass());
      for (const std::size_t bucket : table.buckets_of(tensor)) {
        TensorView& shard = directions.by_bucket[bucket];
        if (shard.data != nullptr) continue;
        shard = context().backend->allocate_state(dtype, table.shard(bucket).size);
      }
    }
    driver_of(gradient, chosen).apply_into(directions, [&](std::size_t tensor) {
      return PassDriver::PlainRule{&first_passes.at(step.rule(tensor))};
    });
    // A rank that runs out of memory goes on with the exchange, so that it can tell the others.
    std::string failure;
    const auto attempt = [&](const TensorView& values, const Matrix& matrix) {
      if (!failure.empty()) return;
      const std::string error = error_from<std::exception>([&] { orthogonalize_(values, matrix); });
      if (error.empty()) return;
      failure = concat("Muon could not orthogonalize '", table[matrix.tensor].name, "': ", error);
    };
    for (const auto& [owners, theirs] : matrices) {
      orthogonalize_on_owners(context(), owners, dealt(owners, theirs), directions.by_bucket, dtype,
                              attempt);
    }
    context().coordinator.fail_if_any(failure);
    share_tied(chosen, directions);
    return directions;
  }

  /// Matrix products may round differently on another node, and tied copies must not drift apart.
  void share_tied(const std::vector<bool>& chosen, const Directions& directions) const {
    for (const Tie& tie : context().ties) {
      if (!chosen[tie.tensor]) continue;
      // Another stage may hold its directions in another dtype.
      for (const std::size_t bucket : context().table.buckets_of(tie.tensor)) {
        const TensorView& shard = directions.by_bucket[bucket];
        const TensorView message = context().buffers.take(DType::kFloat32, shard.size);
        context().backend->copy_one(message, shard);
        tie.holders->broadcast(message, 0)->wait();
        context().backend->copy_one(shard, message);
      }
    }
  }

  [[nodiscard]] const Settings& group_of(std::size_t tensor) const {
    return settings()[context().table.group_in_optimizer(tensor)];
  }

  [[nodiscard]] std::vector<bool> for_muon(std::vector<bool> tensors) const {
    for (const std::size_t t : where(tensors)) tensors[t] = group_of(t).flag("use_muon");
    return tensors;
  }

  /// Also fills in each tensor's factor on the learning rate.
  MatricesByOwners matrices_in(const std::vector<bool>& chosen,
                               std::vector<float>& rate_factors) const {
    const TensorTable& table = context().table;
    MatricesByOwners all;
    rate_factors.resize(chosen.size());
    for (const std::size_t t : where(chosen)) {
      const SplitTensor* split = table.split_of(t);
      const bool by_slice = split != nullptr && are_whole_in_slices(split->split, group_of(t));
      auto [matrices, rate_factor] =
          matrices_of(t, by_slice ? table[t].shape : table.whole_shape(t), group_of(t));
      extend(all[{table.holders_of(t), by_slice}], matrices);
      rate_factors[t] = rate_factor;
    }
    return all;
  }

  /// A batch is about as large as a bucket, unless that has fewer matrices than there are ranks.
  [[nodiscard]] std::vector<Batch> dealt(Owners owners, std::vector<Matrix> matrices) const {
    const int ranks = owners.count(context());
    return deal(std::move(matrices), ranks, context().plan.bucket_size / ranks);
  }

  [[nodiscard]] std::string share_text(const std::vector<bool>& chosen) const {
    const std::vector<std::size_t> tensors = where(chosen);
    const auto size = [&](std::size_t tensor) { return context().table.whole_size(tensor); };
    return concat(counted(std::ssize(tensors), "tensor"), " with ",
                  counted(sum_over(tensors, size), "element"));
  }

  [[nodiscard]] std::string owners_text(const std::vector<bool>& chosen) const {
    std::vector<float> unused;
    std::string text;
    for (const auto& [owners, matrices] : matrices_in(chosen, unused)) {
      const int ranks = owners.count(context());
      if (ranks == 1 || matrices.empty()) continue;
      const std::vector<double> work = work_by_rank(dealt(owners, matrices), ranks);
      const double mean = sum_over(work, std::identity()) / ranks;
      const std::int64_t count = sum_over(matrices, &Matrix::count);
      text +=
          concat("\none rank orthogonalizes each of ", count, owners.holders > 0 ? " split" : "",
                 count == 1 ? " matrix" : " matrices", "; the busiest does ",
                 std::lround(100 * std::ranges::max(work) / mean), "% of the mean work");
    }
    return text;
  }

  Orthogonalize orthogonalize_;
};

void step_full_tensor(Backend& backend, const UpdateSpan& span, const Muon& rule,
                      const TensorMatrices& parts, const Orthogonalize& orthogonalize) {
  const DType dtype = dtype_for(std::ranges::any_of(parts.matrices, &Matrix::in_fp32));
  const TensorView direction = backend.allocate(dtype, span.weight.size);
  const AnyRule first_pass = rule.first_pass();
  UpdateSpan first = span;
  first.rule = &first_pass;
  first.weight = direction;
  first.master = nullptr;
  backend.apply({&first, 1});
  for (const Matrix& m : parts.matrices) orthogonalize(direction.slice(m.begin, m.size()), m);
  UpdateSpan second = span;
  second.gradient = direction;
  second.gradient_scale = parts.rate_factor;
  backend.apply({&second, 1});
}

}  // namespace

UpdaterFactory updater(Orthogonalize orthogonalize) {
  return {[call = std::move(orthogonalize)](EngineContext& context, std::size_t optimizer) {
    return std::make_unique<MuonUpdater>(context, optimizer, call);
  }};
}

void step_standalone(std::span<const Hyperparameters> groups, std::span<StandaloneTensor> tensors,
                     std::span<const Shape> shapes, int threads,
                     const Orthogonalize& orthogonalize) {
  const std::vector<Settings> settings = kind().resolve(groups);
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const std::size_t group = tensors[i].group;
    check_shape(concat("a parameter of group ", group), shapes[i], settings.at(group));
  }
  const auto own_step = [&](Backend& backend, const UpdateSpan& span) {
    const auto* rule = std::get_if<Muon>(std::get<const AnyRule*>(span.rule));
    if (rule == nullptr) return false;
    const std::size_t i = span.tensor;
    step_full_tensor(backend, span, *rule, matrices_of(i, shapes[i], settings[tensors[i].group]),
                     orthogonalize);
    return true;
  };
  shardwise::step_standalone(kind(), groups, tensors, threads, own_step);
}

}  // namespace shardwise::muon
