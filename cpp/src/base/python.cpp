#include "base/python.h"

#include <ATen/record_function.h>
#include <unistd.h>

#include <exception>
#include <map>
#include <utility>
#include <vector>

#include "base/bridge.h"

// The library links to no Python. These resolve to the interpreter's own if the process has one.
#pragma GCC visibility push(default)
extern "C" {
[[gnu::weak]] int Py_IsInitialized();
[[gnu::weak]] int PyGILState_Check();
[[gnu::weak]] int PyGILState_Ensure();
[[gnu::weak]] void PyGILState_Release(int state);
[[gnu::weak]] int PyContextVar_Get(void* variable, void* otherwise, void** value);
[[gnu::weak]] void* PyFrame_GetBack(void* frame);
[[gnu::weak]] void* PyEval_SaveThread();
[[gnu::weak]] void PyEval_RestoreThread(void* state);
[[gnu::weak]] void Py_DecRef(void* object);
}
#pragma GCC visibility pop

namespace tms::python {
namespace {

struct Binding {
  std::uint64_t id;
  Owner owner;
  void* object;
  bool is_running = true;
};

/// Innermost last.
thread_local std::vector<Binding> bindings;

/// Unlike the vector, this costs nothing to look at, and is still there while the thread ends.
thread_local bool has_bindings = false;

/// How many ops this thread is inside. They are counted only while it has bindings.
thread_local int op_depth = 0;
thread_local at::CallbackHandle op_callback = at::INVALID_CALLBACK_HANDLE;

/// How deep in the stack the owner is running, or 0 if it is not running. A task is outermost.
int depth_of(const Binding& binding) {
  if (binding.owner == Owner::Context) {
    void* value = nullptr;
    PyContextVar_Get(binding.object, nullptr, &value);
    Py_DecRef(value);
    return value != nullptr ? 1 : 0;
  }
  // A suspended generator has no caller.
  int callers = 0;
  for (void* frame = PyFrame_GetBack(binding.object); frame != nullptr; ++callers) {
    Py_DecRef(std::exchange(frame, PyFrame_GetBack(frame)));
  }
  return callers > 0 ? 1 + callers : 0;
}

std::unique_ptr<at::ObserverContext> on_op_start(const at::RecordFunction& /*op*/) {
  if (op_depth++ == 0) {
    refresh_regions();
  }
  return nullptr;
}

void on_op_end(const at::RecordFunction& /*op*/, at::ObserverContext* /*context*/) { --op_depth; }

pid_t exiting_thread = 0;
std::terminate_handler other_terminate_handler = nullptr;

/// Python ends a thread that asks for the GIL during shutdown by unwinding it. Torch asks in a
/// destructor, where unwinding terminates the process.
[[noreturn]] void park_or_terminate() {
  if (Py_IsInitialized() == 0 && gettid() != exiting_thread && !std::current_exception()) {
    for (;;) {
      ::pause();
    }
  }
  other_terminate_handler();
  __builtin_unreachable();
}

}  // namespace

void bind_region(std::uint64_t id, Owner owner, void* object) {
  bindings.push_back({id, owner, object});
  has_bindings = true;
  if (op_callback == at::INVALID_CALLBACK_HANDLE) {
    op_callback = at::addThreadLocalCallback(
        at::RecordFunctionCallback(on_op_start, on_op_end).scopes({at::RecordScope::FUNCTION}));
  }
}

void close_region(std::uint64_t id) {
  core::close_region(id);
  refresh_regions();
  if (bindings.empty() && op_callback != at::INVALID_CALLBACK_HANDLE) {
    at::removeCallback(std::exchange(op_callback, at::INVALID_CALLBACK_HANDLE));
  }
}

void refresh_regions_in_allocator() noexcept {
  if (has_bindings && (op_depth == 0 || (Py_IsInitialized() != 0 && PyGILState_Check() != 0))) {
    refresh_regions();
  }
}

void refresh_regions() noexcept {
  if (!has_bindings || Py_IsInitialized() == 0) {
    return;
  }
  const int state = PyGILState_Ensure();
  // The garbage collector may run meanwhile, and so enter this function again.
  has_bindings = false;
  std::vector<Binding> kept;
  std::multimap<int, Binding> resumed;
  for (Binding binding : std::exchange(bindings, {})) {
    if (!core::is_region_open(binding.id)) {
      continue;
    }
    const int depth = depth_of(binding);
    const bool was_running = std::exchange(binding.is_running, depth > 0);
    if (binding.is_running && !was_running) {
      resumed.emplace(depth, binding);
      continue;
    }
    if (was_running && !binding.is_running) {
      core::set_region_suspended(binding.id, true);
    }
    kept.push_back(binding);
  }
  // Each region that resumes becomes the innermost, so the outermost owner goes first.
  for (const auto& [depth, binding] : resumed) {
    core::set_region_suspended(binding.id, false);
    kept.push_back(binding);
  }
  bindings.insert(bindings.begin(), kept.begin(), kept.end());
  has_bindings = !bindings.empty();
  PyGILState_Release(state);
}

void without_gil(c10::function_ref<void()> wait) {
  const bool has_gil =
      Py_IsInitialized != nullptr && Py_IsInitialized() != 0 && PyGILState_Check() != 0;
  void* state = has_gil ? PyEval_SaveThread() : nullptr;
  std::exception_ptr error;
  try {
    wait();
  } catch (const std::exception&) {
    error = std::current_exception();
  }
  if (has_gil) {
    PyEval_RestoreThread(state);
  }
  if (error) {
    std::rethrow_exception(error);
  }
}

void park_at_exit() {
  if (std::exchange(exiting_thread, gettid()) == 0) {
    other_terminate_handler = std::set_terminate(park_or_terminate);
  }
}

}  // namespace tms::python
