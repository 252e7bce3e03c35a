#pragma once

#include <nanobind/nanobind.h>

#include <memory>

namespace shardwise::bindings {

/// This Python reference may be copied and dropped without the GIL.
using PythonRef = std::shared_ptr<nanobind::object>;

inline PythonRef keep(nanobind::object object) {
  return {new nanobind::object(std::move(object)), [](nanobind::object* held) {
            const nanobind::gil_scoped_acquire gil;
            delete held;
          }};
}

}  // namespace shardwise::bindings
