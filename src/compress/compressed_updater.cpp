#include "compress/compressed_updater.h"

#include <algorithm>

#include "comm/messages.h"
#include "shardwise/error.h"
#include "util/text.h"

namespace shardwise {

CompressedUpdater::CompressedUpdater(EngineContext& context, const CompressedKind& kind,
                                     Joining joining)
    : ShardedState(context, StateSpec::of(kind.state)),
      context_(context),
      kind_(kind),
      joining_(joining) {}

std::vector<std::string> CompressedUpdater::check(std::span<const Hyperparameters> groups) const {
  std::vector<std::string> signature = settings_signature(kind_.name, kind_.resolve(groups));
  for (const Parameter& p : table().tensors()) {
    const TensorView& mask = p.momentum_mask;
    if (mask.data == nullptr) continue;
    if (mask.size != p.weight.size || mask.dtype != DType::kFloat32 ||
        mask.device != p.weight.device) {
      throw InvalidInput(concat("the momentum mask of '", p.name, "' must be ", p.weight.size,
                                " fp32 elements on its device"));
    }
    const double ones = context_.backend->sum_squares({&mask, 1}).value();
    signature.push_back(
        concat("a momentum mask with ", exact_text(ones), " ones for '", p.name, "'"));
  }
  return signature;
}

void CompressedUpdater::prepare(std::span<const Hyperparameters> groups) {
  settings_ = kind_.resolve(groups);
  require_everywhere(StateMask().set(Moments::kMean).set(Moments::kSquare));
}

bool CompressedUpdater::wants_mean(std::span<const Hyperparameters> groups) {
  settings_ = kind_.resolve(groups);
  return is_exact();
}

void CompressedUpdater::update(const ReducedGradient& gradient, StepReport& report) {
  const PassDriver present(context_, *this, &gradient.sums, gradient.present, gradient.scale);
  if (is_exact()) {
    exact_step(present, report);
    ++number("variance_updates");
  } else {
    compressed_step(present, report);
  }
  ++number("steps");
  for (const std::size_t tensor : where(gradient.present)) ++counts(tensor).updates;
}

void CompressedUpdater::exact_step(const PassDriver& present, StepReport& /*report*/) {
  present.apply_and_all_gather([&](std::size_t t) { return passes::ExactStep{adam(t)}; });
}

bool CompressedUpdater::is_frozen(std::int64_t delay) {
  return number("frozen_from") > 0 || step() > schedule(kind_.schedule[0]) + delay;
}

bool CompressedUpdater::freezes_now() {
  if (number("frozen_from") > 0) return false;
  number("frozen_from") = static_cast<double>(step());
  return true;
}

double& CompressedUpdater::number(std::string_view key, double initial) {
  std::vector<double>& values = scalars()[std::string(key)];
  if (values.empty()) values.push_back(initial);
  return values.front();
}

double& CompressedUpdater::number_of(std::size_t tensor, std::string_view key, double initial) {
  return number(std::string(key) + "/" + table()[tensor].name, initial);
}

std::int64_t CompressedUpdater::schedule(std::string_view setting) const {
  return static_cast<std::int64_t>(settings_.front()[setting]);
}

passes::PlainAdam CompressedUpdater::adam(std::size_t tensor) {
  return {settings_of(tensor), variance_updates(), table()[tensor].momentum_mask.data != nullptr};
}

void CompressedUpdater::compress(const PassDriver& messages, StepReport& report) {
  report.phase = context_.plan.mesh.replicate_size == 1 ? "frozen" : "compressed";
  if (context_.plan.mesh.replicate_size == 1) return;
  if (!allreduce_ || allreduce_->buckets() != table().buckets().size()) {
    ShardedState& arrays = *this;
    allreduce_.emplace(context_, arrays, joining_);
  }
  allreduce_->run(messages);
}

PassDriver CompressedUpdater::average_momenta(const PassDriver& present, StepReport& report,
                                              const std::function<float(std::size_t)>& factor) {
  const auto late = present.measure([&](std::size_t t) {
    const passes::PlainAdam rule = adam(t);
    return passes::Outgoing{rule, rule.moments.mean, factor(t)};
  });
  warn_of(late, report);
  PassDriver messages = present.on_messages();
  compress(messages, report);
  return messages;
}

void CompressedUpdater::warn_of(const std::vector<NormSums>& sums, StepReport& report) {
  warned_.resize(2 * sums.size());
  std::vector<bool> fresh(warned_.size());
  for (std::size_t i = 0; i < fresh.size(); ++i) {
    fresh[i] = !warned_[i] && sums[i / 2][i % 2].value() != 0;
  }
  // There is nearly always nothing to report, so one flag is exchanged first.
  if (!any_of_ranks(*context_.dp_group, {contains(fresh, true)})[0]) return;
  fresh = any_of_ranks(*context_.dp_group, fresh);

  std::array<std::vector<std::string>, 2> names;
  for (const std::size_t i : where(fresh)) {
    warned_[i] = true;
    names[i % 2].push_back("'" + table()[i / 2].name + "'");
  }
  if (!names[0].empty()) {
    report.warning +=
        concat("elements of ", join(names[0]), " got their first gradient after the ",
               "variance was frozen. They have no step size, so they will not learn; ", "raise ",
               kind_.schedule[0], " if that matters. ");
  }
  if (!names[1].empty()) {
    report.warning +=
        concat(join(names[1]), " changed between two synchronisations of the workers, ",
               "and that change was overwritten; edit weights only after a step ",
               "whose phase is not 'local'. ");
  }
}

bool CompressedUpdater::is_per_replica(std::string_view array) const {
  return array == kind_.state[passes::kWorkerError];
}

bool CompressedUpdater::is_divided(std::string_view array) const {
  return array == kind_.state[passes::kServerError];
}

StateMask CompressedUpdater::needed_later() const {
  const bool has_errors = context_.plan.mesh.replicate_size > 1;
  return StateMask()
      .set()
      .set(passes::kWorkerError, has_errors)
      .set(passes::kServerError, has_errors);
}

std::string CompressedUpdater::describe() const {
  const DeviceMesh& mesh = context_.plan.mesh;
  const bool decays =
      std::ranges::any_of(settings_, [](auto& s) { return s["weight_decay"] != 0; });
  std::vector<std::string> lines = {concat(kind_.title, ", ", decays ? "decoupled" : "no",
                                           " weight decay, no bias correction, ", kind_.schedule[0],
                                           "=", schedule(kind_.schedule[0]))};
  if (mesh.replicate_size > 1) {
    lines.push_back(concat("compresses between ", mesh.replicate_size, " workers of ",
                           counted(mesh.shard_size, "rank"), " each"));
  } else {
    lines.push_back("nothing is compressed: " + context_.plan.why_no_replicas());
  }
  if (const std::string unwise = kind_.warning(settings_); !unwise.empty()) lines.push_back(unwise);
  return join(lines, "\n");
}

}  // namespace shardwise
