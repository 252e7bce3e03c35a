#include "engine/update/standalone.h"

#include <algorithm>

#include "backend/device_array.h"
#include "engine/plan/placement.h"
#include "engine/update/rule_step.h"
#include "layout/dtypes.h"
#include "shardwise/error.h"
#include "util/lists.h"
#include "util/text.h"

namespace shardwise {
namespace {

/// The tensors of one device share a back end.
struct DeviceTensors {
  Placement placement;
  std::unique_ptr<Backend> backend;
  std::vector<UpdateSpan> spans = {};
};

DeviceTensors& device_of(const TensorView& weight, int threads,
                         std::vector<DeviceTensors>& devices) {
  const auto known = std::ranges::find_if(
      devices, [&](const DeviceTensors& device) { return device.placement.holds(weight); });
  if (known != devices.end()) return *known;
  const Placement placement = Placement::beside(weight, threads);
  return devices.emplace_back(DeviceTensors{placement, placement.make_backend()});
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
  const DTypes dtypes = DTypes::of(t.weight.dtype);
  checked(t.gradient, "gradient",
          t.gradient.dtype == DType::kFloat32 ? DType::kFloat32 : dtypes.grad);

  UpdateSpan span{.tensor = index, .weight = t.weight, .gradient = t.gradient};
  if (dtypes.has_master()) span.master = checked(t.master, "master", dtypes.storage);
  for (std::size_t i = 0; i < kind.state.size(); ++i) {
    if (in_use[i]) span.state[i] = checked(t.state.at(i), kind.state[i], DType::kFloat32);
  }
  return span;
}

void step_tensors(Backend& backend, const RuleStep& step, std::span<UpdateSpan> spans) {
  const auto is_adaptive = [&](const UpdateSpan& span) { return step.adaptive()[span.tensor]; };
  const std::vector<std::size_t> positions = where(spans, is_adaptive);
  if (positions.empty()) return backend.apply(spans);

  const DeviceArray<LayerNorms> norms(backend, positions.size());
  std::vector<UpdateSpan> adaptive;
  for (const std::size_t position : positions) {
    spans[position].norms = norms.at(adaptive.size());
    adaptive.push_back(spans[position]);
  }
  backend.measure(adaptive);
  backend.find_trust(adaptive);
  backend.apply(spans);
}

/// A CPU takes a few tensors at a time, so that the second pass finds them in the cache.
void step_device(DeviceTensors& device, const RuleStep& step) {
  const bool is_batched =
      contains(step.adaptive(), true) && device.placement.device == Device::kCpu;
  for (auto first = device.spans.begin(), end = first; first != device.spans.end(); first = end) {
    std::int64_t elements = (end++)->weight.size;
    while (end != device.spans.end() &&
           (!is_batched || elements + end->weight.size <= kCachedElements)) {
      elements += (end++)->weight.size;
    }
    step_tensors(*device.backend, step, {first, end});
  }
}

}  // namespace

void step_standalone(const RuleKind& kind, std::span<const Hyperparameters> groups,
                     std::span<StandaloneTensor> tensors, int threads, const OwnStep& own_step) {
  const std::vector<Settings> settings = kind.resolve(groups);
  if (tensors.empty()) return;
  const auto in_use = mapped(settings, [&](const Settings& s) { return kind.state_in_use(s); });

  std::vector<DeviceTensors> devices;
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const StandaloneTensor& t = tensors[i];
    DeviceTensors& device = device_of(t.weight, threads, devices);
    device.spans.push_back(span_of(kind, in_use.at(t.group), t, i, device.placement));
  }

  RuleStep step(kind, settings, tensors.size());
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    ++tensors[i].counts.steps;
    step.include(i, tensors[i].group, tensors[i].counts);
  }
  for (DeviceTensors& device : devices) {
    std::vector<UpdateSpan> left;
    for (UpdateSpan& span : device.spans) {
      span.rule = step.rule(span.tensor);
      if (!own_step || !own_step(*device.backend, span)) left.push_back(std::move(span));
    }
    device.spans = std::move(left);
    step_device(device, step);
  }
}

}  // namespace shardwise
