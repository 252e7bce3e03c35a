#include "interop/tensors.h"

#include <nanobind/ndarray.h>

#include <algorithm>
#include <array>
#include <utility>

#include "engine/plan/placement.h"
#include "shardwise/error.h"

namespace shardwise::bindings {
namespace {

namespace nb = nanobind;

constexpr nb::dlpack::dtype dlpack_type(nb::dlpack::dtype_code code, std::uint8_t bits) {
  return {static_cast<std::uint8_t>(code), bits, 1};
}

// These are in the order of DType and of Device.
constexpr std::array kTypes = {
    dlpack_type(nb::dlpack::dtype_code::Float, 32), dlpack_type(nb::dlpack::dtype_code::Bfloat, 16),
    dlpack_type(nb::dlpack::dtype_code::Float, 16), dlpack_type(nb::dlpack::dtype_code::UInt, 8)};
constexpr std::array kDevices = {nb::device::cpu::value, nb::device::cuda::value};

/// This is DLPack's table of functions for a tensor type, as far as version 1 is used here.
struct ExchangeApi {
  std::uint32_t major;
  std::uint32_t minor;
  std::array<void*, 4> others;
  int (*describe)(void* tensor, nb::dlpack::dltensor* description);
};

const ExchangeApi* exchange_api_of(nb::handle type) {
  // An interned name finds Python's cache of type attributes. It lives as long as the process.
  static PyObject* const name = PyUnicode_InternFromString("__dlpack_c_exchange_api__");
  const nb::object capsule = nb::getattr(type, name, nb::none());
  if (PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api") == 0) return nullptr;
  const auto* api = static_cast<const ExchangeApi*>(nb::borrow<nb::capsule>(capsule).data());
  return api->major == 1 && api->describe != nullptr ? api : nullptr;
}

std::optional<TensorView> view_of(void* data, std::int64_t size, nb::dlpack::dtype dtype,
                                  int device_type, std::shared_ptr<void> owner) {
  const auto* type = std::ranges::find(kTypes, dtype);
  const auto* device = std::ranges::find(kDevices, device_type);
  if (type == kTypes.end() || device == kDevices.end()) return std::nullopt;
  return TensorView{data, size, static_cast<DType>(type - kTypes.begin()),
                    static_cast<Device>(device - kDevices.begin()), std::move(owner)};
}

std::optional<TensorView> view_of(const nb::dlpack::dltensor& tensor) {
  std::int64_t size = 1;
  bool is_contiguous = true;
  for (int axis = tensor.ndim; axis-- > 0; size *= tensor.shape[axis]) {
    if (tensor.strides == nullptr || tensor.shape[axis] == 1) continue;
    is_contiguous = is_contiguous && tensor.strides[axis] == size;
  }
  if (!is_contiguous && size > 0) return std::nullopt;
  void* data = size == 0 ? nullptr : static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
  return view_of(data, size, tensor.dtype, tensor.device.device_type, nullptr);
}

}  // namespace

std::optional<TensorView> import_tensor(nb::handle source) {
  using Array = nb::ndarray<nb::c_contig>;
  const auto array = std::make_shared<Array>();
  if (!nb::try_cast(source, *array, /*convert=*/false)) return std::nullopt;
  return view_of(array->data(), static_cast<std::int64_t>(array->size()), array->dtype(),
                 array->device_type(), array);
}

TensorView borrow_tensor(nb::handle source) {
  if (source.is_none()) return {};
  std::optional<TensorView> view;
  if (const ExchangeApi* api = exchange_api_of(source.type())) {
    nb::dlpack::dltensor tensor;
    if (api->describe(source.ptr(), &tensor) != 0) throw nb::python_error();
    view = view_of(tensor);
  } else {
    view = import_tensor(source);
  }
  if (!view || (view->size > 0 && view->data == nullptr)) {
    throw InvalidInput(
        "parameters and gradients must be plain tensors with memory of their own, and an "
        "optimizer's state contiguous float32 ones");
  }
  return *std::move(view);
}

nb::object export_tensor(const TensorView& view) {
  using Owner = std::shared_ptr<void>;
  const nb::capsule owner(new Owner(view.owner),
                          [](void* held) noexcept { delete static_cast<Owner*>(held); });
  return nb::ndarray<nb::pytorch>(view.data, {static_cast<std::size_t>(view.size)}, owner, {},
                                  kTypes.at(static_cast<std::size_t>(view.dtype)),
                                  kDevices.at(static_cast<std::size_t>(view.device)),
                                  Placement::beside(view, 1).gpu)
      .cast(nb::rv_policy::reference);
}

}  // namespace shardwise::bindings
