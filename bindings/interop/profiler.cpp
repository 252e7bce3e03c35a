#include "util/profiler.h"

#include "bindings.h"
#include "interop/python_ref.h"

namespace shardwise::bindings {
namespace {

/// `is_enabled` must be cheap. `range_of` returns a context manager.
void set_python_profiler(const nb::callable& is_enabled, const nb::callable& range_of) {
  set_profiler([enabled = keep(is_enabled), make = keep(range_of)](
                   std::string_view name, std::string_view unit) -> std::shared_ptr<void> {
    const nb::gil_scoped_acquire gil;
    if (!nb::cast<bool>((*enabled)())) return nullptr;
    const PythonRef range = keep((*make)(name, unit));
    range->attr("__enter__")();
    return {range.get(), [range](void* /*range*/) {
              const nb::gil_scoped_acquire again;
              try {
                range->attr("__exit__")(nb::none(), nb::none(), nb::none());
              } catch (nb::python_error& error) {
                error.discard_as_unraisable(*range);
              }
            }};
  });
}

}  // namespace

void bind_profiler(nb::module_& module) {
  module.def("set_profiler", &set_python_profiler, nb::arg("is_enabled"), nb::arg("range_of"));
}

}  // namespace shardwise::bindings
