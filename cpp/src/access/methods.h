/// Hooks on the few Python methods of torch's that reach a tensor's memory without an op.
///
/// A hook replaces the C function behind a method, so it needs no GIL to come or go, and Python
/// code and the compiler see the same method as before. The handlers are in
/// `tms/_access/methods.py`.
#pragma once

#include <cstdint>

namespace tms::access {

/// When a hooked method is answered by its handler.
enum class Trigger : std::uint8_t {
  Failure,  ///< The method has failed, as it does for a sealed storage.
  Address,  ///< The same, or it has given an address in a tag while ops' inputs are observed.
  Always,
};

/// `definition` is the `PyMethodDef` of a method that is not `METH_FASTCALL`. The handler gets what
/// its C function does, less what is null. The caller keeps the callable `handler` alive. While it
/// runs, the method on its thread is the original.
void define_hook(void* definition, void* handler, Trigger trigger);

/// The hooks are in place while one of these exists. Making or destroying one needs `mutex()`.
class MethodHooks {
 public:
  MethodHooks();
  MethodHooks(const MethodHooks&) = delete;
  MethodHooks& operator=(const MethodHooks&) = delete;
  ~MethodHooks();
};

}  // namespace tms::access
