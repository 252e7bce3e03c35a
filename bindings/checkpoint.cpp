#include "checkpoint/checkpoint.h"

#include <nanobind/stl/function.h>

#include <cmath>

#include "bindings.h"
#include "checkpoint/export.h"
#include "checkpoint/inspect.h"
#include "store/scratch_file.h"

namespace shardwise::bindings {
namespace {

using namespace checkpoint;  // NOLINT: all of this file is about it.

using Callback = std::function<std::string(Reader*)>;

/// Takes over the state of another library's gradient scaler.
void resume_loss_scale(Checkpointable& engine, double scale, std::int64_t clean_steps) {
  if (!std::isfinite(scale) || scale <= 0 || clean_steps < 0) {
    throw InvalidInput("its scale must be finite and above 0, and its count of steps at least 0");
  }
  engine.guard().restore({scale, engine.guard().state().credit, clean_steps, 0});
}

void read_into(Reader& reader, std::string_view key, const TensorView& host) {
  if (host.device != Device::kCpu || host.bytes() != reader.array(key).bytes()) {
    throw InvalidInput("an array must be read into host memory of its own size");
  }
  reader.read(key, 0, host);
}

void bind_reader(nb::module_& module) {
  nb::class_<Array>(module, "SavedArray")
      .def_prop_ro("dtype", [](const Array& array) { return array.type->name; })
      .def_ro("shape", &Array::shape);

  nb::class_<SavedTensor>(module, "SavedTensor")
      .def_ro("name", &SavedTensor::name)
      .def_ro("group", &SavedTensor::group)
      .def_ro("counts", &SavedTensor::counts)
      .def_ro("state", &SavedTensor::state);

  nb::class_<Manifest>(module, "Manifest")
      .def_ro("ranks", &Manifest::ranks)
      .def_ro("optimizer", &Manifest::optimizer)
      .def_ro("groups", &Manifest::groups)
      .def_ro("tensors", &Manifest::tensors);

  nb::class_<Reader>(module, "Checkpoint")
      .def(nb::init<const Path&>(), WithoutGil())
      .def_prop_ro("folder", &Reader::folder)
      .def_prop_ro("manifest", &Reader::manifest)
      .def("has", &Reader::has)
      .def("array", &Reader::array, nb::rv_policy::reference_internal)
      .def("checksums", &Reader::checksums)
      .def("verify", nb::overload_cast<std::string_view>(&Reader::verify), WithoutGil())
      .def("verify_all", &Reader::verify_all, WithoutGil())
      .def("read_into", &read_into, WithoutGil())
      .def("summary", &summary)
      .def("tensor_list", &tensor_list)
      .def("export_model", &export_model, nb::arg("file"), nb::arg("widen"), WithoutGil());

  module.def("state_key", &state_key);
  module.def("attachment_key", &attachment_key);
  module.def("replace_file", &replace_file, WithoutGil());
  module.def("takes_writes_at_offsets", &takes_writes_at_offsets, WithoutGil());
}

}  // namespace

void bind_checkpoint(nb::module_& module) {
  bind_reader(module);

  nb::class_<FrontendArray>(module, "FrontendArray")
      .def(nb::init<std::string, std::string, Shape, TensorView>());
  nb::class_<Model>(module, "Model")
      .def(nb::init<std::vector<FrontendArray>, decltype(Model::exported_as)>());
  module.def("check_dtype", [](std::string_view name) { ElementType::named(name); });

  nb::class_<DeviceMesh>(module, "Place")
      .def_prop_ro("pp_stage", &DeviceMesh::pp_rank)
      .def_prop_ro("dp_size", &DeviceMesh::dp_size)
      .def_ro("pp_size", &DeviceMesh::pp_size)
      .def_prop_ro("rank", &DeviceMesh::dp_rank)
      .def_prop_ro("is_first", [](const DeviceMesh& mesh) { return mesh.world_rank == 0; });
  module.def("place_of", [](Checkpointable& engine) { return engine.context().plan.mesh; });

  module.def("resume_loss_scale", &resume_loss_scale);
  module.def("save", &save, WithoutGil());
  module.def(
      "load",
      [](Checkpointable& engine, const Path& folder, const Model& model, const Callback& check,
         const Callback& restore) {
        // The reader goes by pointer, which Python gets as a reference rather than as a copy.
        load(engine, folder, model,
             {[&](Reader& reader) { return check(&reader); },
              [&](Reader& reader) { return restore(&reader); }});
      },
      WithoutGil());
}

}  // namespace shardwise::bindings
