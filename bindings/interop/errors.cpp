#include "bindings.h"
#include "shardwise/error.h"

namespace shardwise::bindings {
namespace {

// The classes are Python's own, so that the command line can catch them without loading the core.
void raise_as(const char* name, const Error& error) {
  // A message may quote bytes that are not UTF-8, and must not be lost over them.
  const std::string_view what = error.what();
  const nb::object message =
      nb::steal(PyUnicode_DecodeUTF8(what.data(), std::ssize(what), "backslashreplace"));
  if (!message.is_valid()) return;
  PyErr_SetObject(nb::module_::import_("shardwise._base.errors").attr(name).ptr(), message.ptr());
}

}  // namespace

void bind_errors() {
  nb::register_exception_translator([](const std::exception_ptr& thrown, void* /*payload*/) {
    try {
      std::rethrow_exception(thrown);
    } catch (const InvalidInput& error) {
      raise_as("InvalidInput", error);
    } catch (const CommunicationError& error) {
      raise_as("CommunicationError", error);
    } catch (const NonFiniteError& error) {
      raise_as("NonFiniteError", error);
    } catch (const Error& error) {
      raise_as("Error", error);
    }
  });
}

}  // namespace shardwise::bindings
