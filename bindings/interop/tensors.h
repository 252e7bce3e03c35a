// TensorView to and from PyTorch, through DLPack, so that nothing here links libtorch.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>

#include "shardwise/tensor.h"

namespace shardwise::bindings {

/// From a contiguous tensor or DLPack capsule, which the view keeps alive.
std::optional<TensorView> import_tensor(nanobind::handle source);

/// As import_tensor(), but also from a tensor with DLPack's C interface, which is several times as
/// quick and keeps nothing alive. None gives a view of nothing. Throws InvalidInput for all else.
TensorView borrow_tensor(nanobind::handle source);

/// A flat torch tensor on the view's memory, which it keeps alive if the view has an owner.
nanobind::object export_tensor(const TensorView& view);

}  // namespace shardwise::bindings

/// None stands for a view of nothing.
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
