#include "engine/plan/placement.h"

#include <algorithm>
#include <array>

#include "backend/gpu/gpu_backend.h"
#include "shardwise/error.h"
#include "store/scratch_file.h"
#include "util/text.h"

namespace shardwise {
namespace {

void place_weights(Placement& placement, const Options& options,
                   std::span<const Parameter> parameters) {
  if (options.stage != 3) {
    if (!options.offload_weights) return;
    throw InvalidInput(concat("offload_weights is for stage 3, but stage is ", options.stage));
  }
  placement.weights = options.offload_weights.value_or(options.offload);
  placement.has_state = std::ranges::any_of(
      parameters, [](const Parameter& p) { return p.group != Parameter::kNoGroup; });
  const bool are_apart =
      (placement.weights == Offload::kNone) != (placement.offload == Offload::kNone);
  if (!are_apart || placement.device == Device::kCpu) return;
  if (placement.has_state || placement.weights == Offload::kNone) {
    throw InvalidInput(
        "offload_weights needs offload too: the update runs where the weight shards are, so they "
        "and the state leave the GPU together. Pass offload='cpu' or offload='disk'");
  }
  // The back end allocates weight shards where it would allocate state.
  placement.offload = Offload::kCpu;
}

}  // namespace

Placement Placement::beside(const TensorView& weight, int threads) {
  if (weight.device == Device::kCpu) return {.threads = threads};
  const std::optional<int> holder = gpu::platform().device_of(weight.data);
  return {.device = weight.device,
          .gpu = holder ? *holder : gpu::platform().current_device(),
          .threads = threads};
}

bool Placement::holds(const TensorView& view) const {
  if (view.device != device) return false;
  if (device == Device::kCpu || view.size == 0 || view.data == nullptr) return true;
  return gpu::platform().device_of(view.data) == gpu;
}

Placement Placement::resolve(const Options& options, std::span<const Parameter> parameters,
                             const Nodes& nodes) {
  TensorView first = parameters.empty() ? TensorView{} : parameters.front().weight;
  for (const Parameter& p : parameters) {
    if (first.data == nullptr && p.weight.device == first.device) first = p.weight;
  }
  Placement placement = beside(first, options.threads.value_or(nodes.cores_for_this_rank));
  placement.offload = options.offload;
  placement.offload_dir = options.offload_dir;
  place_weights(placement, options, parameters);
  if (placement.uses_disk()) {
    if (options.offload_dir.empty()) {
      throw InvalidInput("offload to disk needs offload_dir, a folder for its scratch files");
    }
    placement.disk_access = ScratchFile(options.offload_dir).describe();
  } else if (!options.offload_dir.empty()) {
    throw InvalidInput("offload_dir is given, but would not be used: offload is not 'disk'");
  }
  return placement;
}

std::string Placement::signature() const {
  constexpr std::array kOffloads = {"no offload", "offload=cpu", "offload=disk"};
  constexpr std::array kWeights = {"", ", offload_weights=cpu", ", offload_weights=disk"};
  return concat("its parameters on ", device == Device::kCpu ? "the CPU" : "a CUDA device", ", ",
                kOffloads.at(static_cast<std::size_t>(offload)),
                kWeights.at(static_cast<std::size_t>(weights)));
}

std::string Placement::describe_offload() const {
  const auto place = [&](Offload where) {
    if (where == Offload::kCpu) return std::string("in host memory");
    return concat("on disk in ", in_quotes(offload_dir), ", ", disk_access);
  };
  const Offload state = has_state ? offload : Offload::kNone;
  if (state == Offload::kCpu && device == Device::kCpu && weights != Offload::kDisk) {
    return "state in host memory, where the weights are anyway";
  }
  if (state == weights) return state == Offload::kNone ? "" : "weights and state " + place(state);
  std::vector<std::string> lines;
  if (weights != Offload::kNone) lines.push_back("weights " + place(weights));
  if (state != Offload::kNone) lines.push_back("state " + place(state));
  return join(lines, "\n");
}

std::unique_ptr<Backend> Placement::make_backend() const {
  if (device == Device::kCpu) return make_cpu_backend(threads);
  return gpu::make_backend(gpu::platform().open(gpu), threads, offload != Offload::kNone);
}

std::unique_ptr<Store> Placement::make_store(Backend& backend) const {
  return offload == Offload::kDisk ? make_disk_store(offload_dir) : make_memory_store(backend);
}

std::unique_ptr<Store> Placement::make_weight_store(Backend& backend) const {
  if (weights != Offload::kDisk) return make_memory_store(backend);
  return make_disk_store(offload_dir, kDiskBufferBytes, "the weights");
}

}  // namespace shardwise
