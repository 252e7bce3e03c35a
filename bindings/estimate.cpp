#include "api/estimate.h"

#include "bindings.h"

namespace shardwise::bindings {

void bind_estimate(nb::module_& module) {
  nb::enum_<DType>(module, "DType")
      .value("fp32", DType::kFloat32)
      .value("bf16", DType::kBFloat16)
      .value("fp16", DType::kFloat16);

  nb::class_<Workload>(module, "Workload")
      .def(nb::init<std::int64_t, DType, std::int64_t, int, int, std::int64_t, std::string,
                    Hyperparameters, double>(),
           nb::arg("parameters"), nb::arg("dtype"), nb::arg("root_parameters"), nb::arg("ranks"),
           nb::arg("nodes"), nb::arg("micro_batches"), nb::arg("rule"), nb::arg("settings"),
           nb::arg("state_bytes_per_parameter"));

  nb::class_<Estimate>(module, "Estimate")
      .def_ro("rule", &Estimate::rule)
      .def_ro("memory", &Estimate::memory)
      .def_ro("bytes_sent", &Estimate::bytes_sent)
      .def_ro("compressed_bytes_sent", &Estimate::compressed_bytes_sent);

  module.def("estimate", &estimate, nb::arg("workload"), nb::arg("options"));
}

}  // namespace shardwise::bindings
