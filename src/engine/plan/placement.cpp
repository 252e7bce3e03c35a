#include "engine/plan/placement.h"

#include "backend/gpu/gpu_backend.h"
#include "shardwise/error.h"
#include "store/scratch_file.h"
#include "util/text.h"

namespace shardwise {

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
  if (options.offload == Offload::kDisk) {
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
  return concat("its parameters on ", device == Device::kCpu ? "the CPU" : "a CUDA device", ", ",
                kOffloads.at(static_cast<std::size_t>(offload)));
}

std::string Placement::describe_offload() const {
  if (offload == Offload::kDisk) {
    return concat("state on disk in ", in_quotes(offload_dir), ", ", disk_access);
  }
  if (offload == Offload::kNone) return "";
  return device == Device::kCpu ? "state in host memory, where the weights are anyway"
                                : "state in host memory";
}

std::unique_ptr<Backend> Placement::make_backend() const {
  if (device == Device::kCpu) return make_cpu_backend(threads);
  return gpu::make_backend(gpu::platform().open(gpu), threads, offload != Offload::kNone);
}

std::unique_ptr<Store> Placement::make_store(Backend& backend) const {
  return offload == Offload::kDisk ? make_disk_store(offload_dir) : make_memory_store(backend);
}

}  // namespace shardwise
