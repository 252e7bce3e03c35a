// Tensors pass to and from PyTorch through DLPack, so that nothing here links libtorch.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>

#include "shardwise/tensor.h"

namespace shardwise::bindings {

/// The source must be a contiguous tensor or DLPack capsule. The view keeps it alive.
std::optional<TensorView> import_tensor(nanobind::handle source);

/// This is like import_tensor(), but prefers DLPack's C interface, which is several times as quick
/// and keeps nothing alive. None gives an empty view. Throws InvalidInput for all else.
TensorView borrow_tensor(nanobind::handle source);

/// Returns a flat torch tensor on the view's memory, and keeps the view's owner alive.
nanobind::object export_tensor(const TensorView& view);

}  // namespace shardwise::bindings

/// None stands for an empty view.
template <>
struct nanobind::detail::type_caster<shardwise::TensorView> {
  NB_TYPE_CASTER(shardwise::TensorView, const_name("typing.Any"))

  bool from_python(handle source, std::uint32_t /*flags*/, cleanup_list* /*cleanup*/) noexcept {
    const auto view = source.is_none() ? Value{} : shardwise::bindings::import_tensor(source);
    if (view) value = *view;
    return view.has_value();
  }

  static handle from_cpp(const Value& view, rv_policy /*policy*/,
                         cleanup_list* /*cleanup*/) noexcept {
    if (view.owner == nullptr && view.data == nullptr) return none().release();
    try {
      return shardwise::bindings::export_tensor(view).release();
    } catch (const std::exception& error) {
      PyErr_SetString(PyExc_RuntimeError, error.what());
      return {};
    }
  }
};
