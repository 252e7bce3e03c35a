#include "backend/cpu/kernels.h"
#include "bindings.h"
#include "comm/nodes.h"

namespace shardwise::bindings {

void bind_machine(nb::module_& module) {
  module.def("cpu_target", &cpu::target_name);
  module.def("usable_cores", [] { return survey_nodes(*single_rank()).cores_for_this_rank; });
}

}  // namespace shardwise::bindings
