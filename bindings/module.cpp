#include "backend/cpu/kernels.h"
#include "bindings.h"
#include "comm/nodes.h"

NB_MODULE(_core, module) {  // NOLINT: the macro takes the module by value.
  using namespace shardwise;
  using namespace shardwise::bindings;
  // A model holds its engine through autograd hooks, which Python does not clear at exit.
  nanobind::set_leak_warnings(false);
  bind_errors();
  bind_ranks(module);
  bind_options(module);
  bind_rules(module);
  bind_cuda(module);
  bind_profiler(module);
  bind_units(module);
  bind_engine(module);
  bind_custom(module);
  bind_state(module);
  bind_checkpoint(module);
  bind_estimate(module);
  module.def("cpu_target", [] { return cpu::kernels().target; });
  module.def("usable_cores", [] { return survey_nodes(*single_rank()).cores_for_this_rank; });
}
