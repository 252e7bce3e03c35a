#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include "interop/tensors.h"

namespace shardwise::bindings {

namespace nb = nanobind;

/// Calls that compute or wait use this, so that other Python threads can run.
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

void bind_errors();
void bind_ranks(nb::module_& module);
void bind_options(nb::module_& module);
void bind_rules(nb::module_& module);
void bind_cuda(nb::module_& module);
void bind_profiler(nb::module_& module);
void bind_units(nb::module_& module);
void bind_engine(nb::module_& module);
void bind_custom(nb::module_& module);
void bind_state(nb::module_& module);
void bind_checkpoint(nb::module_& module);
void bind_estimate(nb::module_& module);

}  // namespace shardwise::bindings
