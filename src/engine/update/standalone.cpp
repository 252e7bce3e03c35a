#include "engine/update/standalone.h"

#include <algorithm>

#include "engine/plan/placement.h"
#include "engine/update/rule_step.h"
#include "shardwise/error.h"
#include "util/text.h"

namespace shardwise {
namespace {

/// The tensors of one device.
struct Site {
  Placement placement;
  std::unique_ptr<Backend> backend;
  std::vector<UpdateSpan> spans = {};
};

Site& site_of(const TensorView& weight, int threads, std::vector<Site>& sites) {
  const auto known =
      std::ranges::find_if(sites, [&](const Site& site) { return site.placement.holds(weight); });
  if (known != sites.end()) return *known;
  const Placement placement = Placement::beside(weight, threads);
  return sites.emplace_back(Site{placement, placement.make_backend()});
}

UpdateSpan span_of(const RuleKind& kind, StateMask in_use, const StandaloneTensor& t,
                   std::size_t index, const Placement& placement) {
  const auto checked = [&](const TensorView& view, std::string_view name, DType dtype) {
    if (view.size != t.weight.size || view.dtype != dtype || !placement.holds(view)) {
      throw InvalidInput(concat("the ", name, " of a parameter in group ", t.group, " must be ",
                                t.weight.size, " ", dtype_name(dtype),
                                " elements on the parameter's device, but is ", view.size, " ",
                                dtype_name(view.dtype), " elements"));
    }
    return static_cast<float*>(view.data);
  };
  if (t.weight.dtype == DType::kByte) throw InvalidInput("parameters must be fp32, bf16 or fp16");
  checked(t.gradient, "gradient",
          t.gradient.dtype == DType::kFloat32 ? DType::kFloat32 : t.weight.dtype);

  UpdateSpan span{.tensor = index, .weight = t.weight, .gradient = t.gradient};
  if (t.weight.dtype != DType::kFloat32) span.master = checked(t.master, "master", DType::kFloat32);
  for (std::size_t i = 0; i < kind.state.size(); ++i) {
    if (in_use[i]) span.state[i] = checked(t.state.at(i), kind.state[i], DType::kFloat32);
  }
  return span;
}

}  // namespace

void step_standalone(const RuleKind& kind, std::span<const Hyperparameters> groups,
                     std::span<StandaloneTensor> tensors, int threads) {
  const std::vector<Settings> settings = kind.resolve(groups);
  if (tensors.empty()) return;
  std::vector<StateMask> in_use;
  in_use.reserve(settings.size());
  for (const Settings& group : settings) in_use.push_back(kind.state_in_use(group));

  std::vector<Site> sites;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const StandaloneTensor& t = tensors[i];
    Site& site = site_of(t.weight, threads, sites);
    site.spans.push_back(span_of(kind, in_use.at(t.group), t, i, site.placement));
  }

  RuleStep step(kind, settings, tensors.size(), 1);
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    ++tensors[i].counts.steps;
    step.include(i, tensors[i].group, tensors[i].counts);
  }
  for (const Site& site : sites) step.step_full_tensors(*site.backend, site.spans);
}

}  // namespace shardwise
