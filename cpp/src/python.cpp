#include "python.h"

#include <unistd.h>

#include <exception>
#include <utility>
#include <vector>

#include "bridge.h"

// The library links to no Python. These resolve to the interpreter's own if the process has one.
#pragma GCC visibility push(default)
extern "C" {
[[gnu::weak]] int Py_IsInitialized();
[[gnu::weak]] int PyGILState_Ensure();
[[gnu::weak]] void PyGILState_Release(int state);
[[gnu::weak]] int PyContextVar_Get(void* variable, void* otherwise, void** value);
[[gnu::weak]] void* PyFrame_GetBack(void* frame);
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

bool is_running(const Binding& binding) {
  void* found = nullptr;
  if (binding.owner == Owner::Context) {
    PyContextVar_Get(binding.object, nullptr, &found);
  } else {
    // A suspended generator has no caller.
    found = PyFrame_GetBack(binding.object);
  }
  Py_DecRef(found);
  return found != nullptr;
}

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
}

void refresh_regions() noexcept {
  if (!has_bindings || Py_IsInitialized() == 0) {
    return;
  }
  const int state = PyGILState_Ensure();
  // The garbage collector may run meanwhile, and so enter this function again.
  has_bindings = false;
  std::vector<Binding> kept;
  std::vector<Binding> resumed;
  for (Binding binding : std::exchange(bindings, {})) {
    if (core::is_region_open(binding.id)) {
      const bool was_running = std::exchange(binding.is_running, is_running(binding));
      if (binding.is_running != was_running) {
        core::set_region_suspended(binding.id, was_running);
      }
      (binding.is_running && !was_running ? resumed : kept).push_back(binding);
    }
  }
  bindings.insert(bindings.begin(), resumed.begin(), resumed.end());
  bindings.insert(bindings.begin(), kept.begin(), kept.end());
  has_bindings = !bindings.empty();
  PyGILState_Release(state);
}

void park_at_exit() {
  if (std::exchange(exiting_thread, gettid()) == 0) {
    other_terminate_handler = std::set_terminate(park_or_terminate);
  }
}

}  // namespace tms::python
