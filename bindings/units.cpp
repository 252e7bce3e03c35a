#include <nanobind/stl/unique_ptr.h>
#include <nanobind/trampoline.h>

#include "bindings.h"
#include "engine/stage3/unsharder.h"
#include "util/digest.h"

namespace shardwise::bindings {
namespace {

/// This keeps the unsharder alive, and not the other way round, since Python's collector could not
/// see a cycle through C++.
class PythonUnitMemory final : public UnitMemory {
 public:
  NB_TRAMPOLINE(UnitMemory);
  PythonUnitMemory(const PythonUnitMemory&) = delete;
  PythonUnitMemory& operator=(const PythonUnitMemory&) = delete;
  explicit PythonUnitMemory(Unsharder& unsharder) : unsharder_(unsharder) {
    unsharder.connect(this);
  }
  ~PythonUnitMemory() override { unsharder_.connect(nullptr); }

  std::vector<TensorView> memory(std::size_t unit) override { NB_OVERRIDE_PURE(memory, unit); }
  bool release(std::size_t unit) override { NB_OVERRIDE_PURE(release, unit); }
  void set_readable(std::size_t unit, bool readable) override {
    NB_OVERRIDE_PURE(set_readable, unit, readable);
  }
  std::vector<std::size_t> edited(std::size_t unit) override { NB_OVERRIDE_PURE(edited, unit); }
  void mark_saved(std::size_t unit, const std::vector<std::size_t>& positions) override {
    NB_OVERRIDE_PURE(mark_saved, unit, positions);
  }

 private:
  Unsharder& unsharder_;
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

/// This keeps bytes for a model that has no engine yet. Its calls hold the GIL, since a garbage
/// collector may make them from any thread.
void bind_disk_store(nb::module_& module) {
  nb::class_<Store>(module, "Store")
      .def_static("on_disk",
                  [](const std::filesystem::path& folder) {
                    return make_disk_store(folder, kDiskBufferBytes, "the weights");
                  })
      .def("create", [](Store& self, std::int64_t size) { return self.create(DType::kByte, size); })
      .def("destroy", &Store::destroy)
      .def("reserve", [](Store& self) { self.reserve(0); })
      .def("read", [](Store& self, std::size_t array) { return self.open(array, Access::kRead); })
      .def("overwrite",
           [](Store& self, std::size_t array) { return self.open(array, Access::kOverwrite); })
      .def("failure", &Store::failure);
}

void bind_splits(nb::module_& module) {
  nb::class_<SplitAxis>(module, "SplitAxis")
      .def(nb::init<int, int, int>(), nb::arg("dim"), nb::arg("size"), nb::arg("split_factor"));
  nb::class_<LocalSplit>(module, "LocalSplit")
      .def("__init__",
           [](LocalSplit* local, Shape shape, std::vector<SplitAxis> axes, int slice) {
             Split split{std::move(shape), std::move(axes)};
             split.check();
             new (local) LocalSplit{std::move(split), slice};
           })
      .def("indices", [](const LocalSplit& local, std::size_t dim) {
        return std::vector(Slice::all_of(local.split).at(local.slice).indices(dim));
      });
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
      .def(nb::init<std::vector<Unit>, int, std::vector<TiedWeight>, std::vector<int>, int,
                    decltype(Partition::splits)>());
  bind_splits(module);

  module.def("count_buckets", &count_buckets, nb::arg("sizes"), nb::arg("ranks"));
  module.def("digest_of", &digest_of_bytes, WithoutGil());
  bind_disk_store(module);
  nb::class_<Range>(module, "Range").def_ro("begin", &Range::begin).def_ro("size", &Range::size);
  nb::class_<Unsharder> unsharder(module, "Unsharder");
  nb::class_<UnitMemory, PythonUnitMemory>(module, "UnitMemory")
      .def(nb::init<Unsharder&>(), nb::keep_alive<1, 2>());
  unsharder.def("begin_forward", &Unsharder::begin_forward)
      .def("end_forward", &Unsharder::end_forward, nb::arg("expects_backward"), WithoutGil())
      .def("abandon_forward", &Unsharder::abandon_forward)
      .def("begin_backward", &Unsharder::begin_backward)
      .def("note_own_collectives", &Unsharder::note_own_collectives)
      .def("end_backward", &Unsharder::end_backward, WithoutGil())
      .def("enter", &Unsharder::enter, nb::arg("unit"), nb::arg("on_demand"), WithoutGil())
      .def("leave", &Unsharder::leave, nb::arg("unit"), nb::arg("stays"), WithoutGil())
      .def("enter_backward", &Unsharder::enter_backward, WithoutGil())
      .def("write_back_all", &Unsharder::write_back_all, WithoutGil())
      .def("refresh", &Unsharder::refresh, WithoutGil())
      .def("agree_on_shard_edit", &Unsharder::agree_on_shard_edit, WithoutGil())
      .def("idle_pieces", &Unsharder::idle_pieces, WithoutGil())
      .def(
          "open_piece",
          [](Unsharder& self, std::size_t tensor, Range piece, bool writes) {
            return self.open_piece(tensor, piece, writes ? Access::kUpdate : Access::kRead);
          },
          nb::arg("tensor"), nb::arg("piece"), nb::arg("writes"), WithoutGil())
      .def("end_shard_edit", &Unsharder::end_shard_edit, WithoutGil())
      .def("require_intact", &Unsharder::require_intact, WithoutGil())
      .def("gathers_much_on_demand", &Unsharder::gathers_much_on_demand)
      .def("release_idle", &Unsharder::release_idle, WithoutGil())
      .def("open", &Unsharder::open, WithoutGil())
      .def("keep", &Unsharder::keep, WithoutGil())
      .def("close", &Unsharder::close, WithoutGil());
}

}  // namespace shardwise::bindings
