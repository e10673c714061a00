#include "dispatch.h"
#include "scopes.h"

namespace tms {
namespace {

thread_local int depth = 0;

}  // namespace

void enter_guard() {
  ++depth;
  dispatch::start_watching();
  core::raise_guard();
}

void exit_guard() {
  TORCH_CHECK(depth > 0, "tms: cannot exit a guard: this thread has not entered one");
  --depth;
  core::lower_guard();
  dispatch::stop_watching();
}

void guard_if_requested() {
  if (checked(core::is_guard_requested)) {
    dispatch::start_watching();
  }
}

}  // namespace tms
