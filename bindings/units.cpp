#include <nanobind/trampoline.h>

#include "bindings.h"
#include "engine/unsharder.h"

namespace shardwise::bindings {
namespace {

/// The engine gets this anew with each call. If it kept it, the two would be part of a cycle that
/// Python's collector cannot see.
struct PythonUnitMemory : UnitMemory {
  NB_TRAMPOLINE(UnitMemory);

  std::vector<TensorView> memory(std::size_t unit) override { NB_OVERRIDE_PURE(memory, unit); }
  void release(std::size_t unit) override { NB_OVERRIDE_PURE(release, unit); }
  void set_readable(std::size_t unit, bool readable) override {
    NB_OVERRIDE_PURE(set_readable, unit, readable);
  }
};

/// Does one rank's planning, for a model that need not exist.
std::size_t count_buckets(const std::vector<std::int64_t>& sizes, int ranks) {
  std::vector<Parameter> model;
  model.reserve(sizes.size());
  for (const std::int64_t size : sizes) {
    model.push_back({std::to_string(model.size()), {size}, {nullptr, size, DType::kBFloat16}});
  }
  const Plan plan = Plan::resolve({}, false, model, 0, ranks, {});
  TensorTable table(plan);
  table.register_parameters(model);
  return table.buckets().size();
}

}  // namespace

void bind_units(nb::module_& module) {
  using Index = std::optional<std::size_t>;
  nb::class_<Unit>(module, "Unit")
      .def(nb::init<std::string, Index, std::vector<std::size_t>>(), nb::arg("name"),
           nb::arg("parent").none(), nb::arg("tensors"));
  nb::class_<TiedWeight>(module, "TiedWeight")
      .def(nb::init<std::vector<int>, Index>(), nb::arg("pp_stages"), nb::arg("tensor").none());
  nb::class_<Partition>(module, "Partition")
      .def(nb::init<std::vector<Unit>, int, std::vector<TiedWeight>, std::vector<int>>());

  module.def("count_buckets", &count_buckets, nb::arg("sizes"), nb::arg("ranks"));
  nb::class_<UnitMemory, PythonUnitMemory>(module, "UnitMemory").def(nb::init<>());
  nb::class_<Unsharder>(module, "Unsharder")
      .def("enter_forward", &Unsharder::enter_forward, WithoutGil())
      .def("leave_forward", &Unsharder::leave_forward, WithoutGil())
      .def("enter_backward", &Unsharder::enter_backward, WithoutGil())
      .def("release_idle", &Unsharder::release_idle, WithoutGil())
      .def("open", &Unsharder::open, WithoutGil())
      .def("keep", &Unsharder::keep, WithoutGil())
      .def("close", &Unsharder::close, WithoutGil());
}

}  // namespace shardwise::bindings
