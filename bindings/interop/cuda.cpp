#include "backend/cuda/cuda.h"

#include "bindings.h"
#include "engine/core.h"
#include "interop/python_ref.h"

namespace shardwise::bindings {
namespace {

void set_frontend(const nb::callable& stream, const nb::callable& allocate) {
  cuda::set_frontend({
      .stream =
          [call = keep(stream)](int device) {
            const nb::gil_scoped_acquire gil;
            return nb::cast<std::uintptr_t>((*call)(device));
          },
      .allocate =
          [call = keep(allocate)](int device, std::int64_t bytes) {
            const nb::gil_scoped_acquire gil;
            const TensorView memory = import_tensor((*call)(device, bytes)).value();
            return std::shared_ptr<void>(memory.owner, memory.data);
          },
  });
}

}  // namespace

void bind_cuda(nb::module_& module) {
  module.def("set_cuda_frontend", &set_frontend, nb::arg("stream"), nb::arg("allocate"));
  module.def("offloads", [](EngineCore& engine) { return engine.context().backend->offloads(); });

  nb::class_<cuda::Support>(module, "CudaSupport")
      .def_ro("built", &cuda::Support::built)
      .def_ro("architectures", &cuda::Support::architectures)
      .def_ro("runtime", &cuda::Support::runtime)
      .def_ro("devices", &cuda::Support::devices)
      .def_ro("problem", &cuda::Support::problem);
  module.def("cuda_support", &cuda::support);
}

}  // namespace shardwise::bindings
