// Python runs a signal's handler between any two bytecodes, so its exception can tear bookkeeping
// apart. Blocking the signal does not help: another thread then takes it for Python. Instead, the
// process's own handler is swapped for one that only takes note.
#include "interop/signals.h"

#include <pthread.h>

#include <array>
#include <atomic>
#include <csignal>
#include <memory>
#include <utility>

#include "bindings.h"
#include "shardwise/error.h"

namespace shardwise::bindings {
namespace {

using Action = struct sigaction;

/// These signals come from outside. A DataLoader raises from its handler of SIGCHLD.
constexpr std::array kSignals{SIGHUP,  SIGINT,  SIGQUIT, SIGUSR1, SIGUSR2,
                              SIGALRM, SIGTERM, SIGCHLD, SIGXCPU, SIGVTALRM};

/// Each signal that arrives sets the bit of its number.
std::atomic<unsigned> noted = 0;

// The rest belongs to the main thread.
pthread_t main_thread;
nb::handle get_handler;
int depth = 0;
bool is_in_handler = false;
std::array<std::optional<Action>, kSignals.size()> replaced;
/// A handler that was already due when the deferral began raised this.
nb::python_error* postponed = nullptr;

bool in_main_thread() { return pthread_equal(pthread_self(), main_thread) != 0; }

void take_note(int number) { noted |= 1U << number; }

void postpone_due_errors() {
  while (Py_MakePendingCalls() != 0) {
    auto error = std::make_unique<nb::python_error>();
    if (postponed == nullptr) postponed = error.release();
  }
}

int raise_postponed(void* error) {
  const std::unique_ptr<nb::python_error> owned(static_cast<nb::python_error*>(error));
  owned->restore();
  return -1;
}

void replace_handlers() {
  Action noting{};
  noting.sa_handler = take_note;
  noting.sa_flags = SA_ONSTACK | SA_RESTART;
  for (std::size_t i = 0; i < kSignals.size(); ++i) {
    // Without a handler in Python, a signal keeps its usual effect.
    if (PyCallable_Check(get_handler(kSignals[i]).ptr()) == 0) continue;
    sigaction(kSignals[i], &noting, &replaced[i].emplace());
  }
}

void restore_handlers() {
  for (std::size_t i = 0; i < kSignals.size(); ++i) {
    const std::optional<Action> before = std::exchange(replaced[i], std::nullopt);
    if (!before) continue;
    Action current{};
    sigaction(kSignals[i], &*before, &current);
    // One that was installed in the meantime stays.
    if (current.sa_handler != take_note) sigaction(kSignals[i], &current, nullptr);
  }
}

void defer() {
  replace_handlers();
  postpone_due_errors();
}

/// The handlers run at Python's next check, and not in here, so that a `with` block whose
/// `__enter__` has ended gets its `__exit__`.
void resume() {
  restore_handlers();
  if (postponed != nullptr) Py_AddPendingCall(raise_postponed, std::exchange(postponed, nullptr));
  const unsigned due = noted.exchange(0);
  for (const int number : kSignals) {
    if ((due >> number & 1U) != 0) std::raise(number);
  }
}

void after_fork() {
  main_thread = pthread_self();
  restore_handlers();
  noted = 0;
  postponed = nullptr;
}

/// Suspends the innermost deferral.
class ResumedSignals {
 public:
  ResumedSignals() {
    if (applies_ && --depth == 0) resume();
  }
  ResumedSignals(const ResumedSignals&) = delete;
  ResumedSignals& operator=(const ResumedSignals&) = delete;
  ~ResumedSignals() {
    if (applies_ && depth++ == 0) defer();
  }

 private:
  bool applies_ = in_main_thread() && depth > 0;
};

/// This runs a function under a `Guard`. No bytecode runs between its call and the guard, and it
/// adds no frame to the stack.
template <class Guard>
struct Guarded {
  nb::object function;

  static void bind(nb::module_& module, const char* name) {
    const auto call = [](const Guarded& self, const nb::args& args, const nb::kwargs& kwargs) {
      const Guard guard;
      PyObject* result = PyObject_Call(self.function.ptr(), args.ptr(), kwargs.ptr());
      if (result == nullptr) throw nb::python_error();
      return nb::steal(result);
    };
    const auto as_method = [method = nb::module_::import_("types").attr("MethodType").ptr()](
                               nb::handle self, nb::handle instance, nb::handle /*owner*/) {
      return instance.is_none() ? nb::borrow(self) : nb::handle(method)(self, instance);
    };
    nb::class_<Guarded>(module, name, nb::dynamic_attr())
        .def(nb::init<nb::object>())
        .def("__call__", call,
             nb::sig("def __call__(self, *args: object, **kwargs: object) -> object"))
        .def("__get__", as_method, nb::arg("instance").none(), nb::arg("owner") = nb::none());
  }
};

}  // namespace

DeferredSignals::DeferredSignals() {
  if (!in_main_thread()) return;
  if (is_in_handler) {
    throw Error(
        "a signal handler called shardwise while this rank was waiting for others; have the "
        "handler set a flag, and act on that between steps");
  }
  if (depth++ == 0) defer();
}

DeferredSignals::~DeferredSignals() {
  if (in_main_thread() && --depth == 0) resume();
}

void run_signal_handlers() {
  if (!in_main_thread()) return;
  if (depth > 0) resume();
  is_in_handler = true;
  std::exception_ptr raised;
  if (Py_MakePendingCalls() != 0) raised = std::make_exception_ptr(nb::python_error());
  if (depth > 0) defer();
  is_in_handler = false;
  if (raised) std::rethrow_exception(raised);
}

void bind_signals(nb::module_& module) {
  const nb::object thread = nb::module_::import_("threading").attr("main_thread")();
  main_thread = nb::cast<pthread_t>(thread.attr("ident"));
  // The public function takes a microsecond to make an enum of the answer.
  get_handler = nb::object(nb::module_::import_("_signal").attr("getsignal")).release();
  pthread_atfork(nullptr, nullptr, after_fork);
  Guarded<DeferredSignals>::bind(module, "Uninterrupted");
  Guarded<ResumedSignals>::bind(module, "Interruptible");
}

}  // namespace shardwise::bindings
