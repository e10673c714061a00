#include "access/methods.h"

#include <array>
#include <utility>

#include "access/observer.h"
#include "access/profiler.h"
#include "access/seal.h"
#include "base/bridge.h"

// The library links to no Python. These resolve to the interpreter's own if the process has one.
#pragma GCC visibility push(default)
extern "C" {
[[gnu::weak]] void* PyObject_CallFunctionObjArgs(void* callable, ...);
[[gnu::weak]] void* PyLong_AsVoidPtr(void* number);
[[gnu::weak]] void PyErr_Clear();
[[gnu::weak]] void Py_DecRef(void* object);  // NOLINT(readability-redundant-declaration)
}
#pragma GCC visibility pop

namespace tms::access {
namespace {

/// Only a method with `kTakesKeywords` is given the third argument, and the others ignore it.
using Method = void* (*)(void* self, void* argument, void* keywords);

constexpr int kTakesKeywords = 2;

/// The start of a `PyMethodDef`, which is part of Python's stable ABI.
struct Definition {
  const char* name;
  Method method;
  int flags;
};

struct Hook {
  Definition* definition;
  Method original;
  void* handler;
  Trigger trigger;
};

constexpr std::size_t kMostHooks = 12;

std::array<Hook, kMostHooks> hooks{};
std::size_t hook_count = 0;
std::size_t hook_users = 0;

/// The original's result, or null if the handler is to answer.
void* try_original(const Hook& hook, void* self, void* argument, void* keywords) {
  void* result = nullptr;
  try {
    result = hook.original(self, argument, keywords);
  } catch (const c10::Error&) {
    // `is_shared` does not catch the seal's error, which would end the process.
    return nullptr;
  }
  const bool needs_a_look = result != nullptr && hook.trigger == Trigger::Address &&
                            are_inputs_needed() &&
                            core::is_claimed(address(PyLong_AsVoidPtr(result)));
  if (needs_a_look) {
    Py_DecRef(std::exchange(result, nullptr));
  }
  PyErr_Clear();
  return result;
}

template <std::size_t Index>
void* hooked(void* self, void* argument, void* third) {
  thread_local bool is_in_handler = false;
  const Hook& hook = hooks[Index];
  void* keywords = (hook.definition->flags & kTakesKeywords) != 0 ? third : nullptr;
  if (is_in_handler) {
    return hook.original(self, argument, keywords);
  }
  void* result =
      hook.trigger == Trigger::Always ? nullptr : try_original(hook, self, argument, keywords);
  if (result == nullptr) {
    is_in_handler = true;
    result = self != nullptr
                 ? PyObject_CallFunctionObjArgs(hook.handler, self, argument, keywords, nullptr)
                 : PyObject_CallFunctionObjArgs(hook.handler, argument, keywords, nullptr);
    is_in_handler = false;
  }
  return result;
}

template <std::size_t... Indices>
void update_hooks(std::index_sequence<Indices...> /*indices*/) {
  constexpr std::array<Method, kMostHooks> kMethods{&hooked<Indices>...};
  for (std::size_t index = 0; index < hook_count; ++index) {
    hooks[index].definition->method = hook_users > 0 ? kMethods[index] : hooks[index].original;
  }
}

void update_hooks() {
  update_hooks(std::make_index_sequence<kMostHooks>());
  set_profiler_hook(hook_users > 0);
}

}  // namespace

void define_hook(void* definition, void* handler, Trigger trigger) {
  auto* own = static_cast<Definition*>(definition);
  const std::scoped_lock lock(mutex());
  std::size_t index = 0;
  while (index < hook_count && hooks[index].definition != own) {
    ++index;
  }
  // A package that is imported again defines its hooks again.
  hooks.at(index) = {own, index < hook_count ? hooks[index].original : own->method, handler,
                     trigger};
  hook_count = std::max(hook_count, index + 1);
  update_hooks();
}

MethodHooks::MethodHooks() {
  ++hook_users;
  update_hooks();
}

MethodHooks::~MethodHooks() {
  --hook_users;
  update_hooks();
}

}  // namespace tms::access
