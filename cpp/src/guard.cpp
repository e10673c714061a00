/// The guard is a dispatcher fallback, on a key that only guarded threads have set.

#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/library.h>

#include <set>

#include "scopes.h"
#include "storage.h"

namespace tms {
namespace {

/// The one mode key that torch leaves unused.
constexpr auto kKey = c10::DispatchKey::TESTING_ONLY_GenericMode;

/// Whether the key was set before each guard that this thread has entered.
thread_local std::vector<bool> outer;

/// Whether an op looks at nothing but the shape and type of its first argument. A view op that has
/// to copy, such as `contiguous`, does so through other ops, which the guard sees in their turn.
bool spares_first_argument(const c10::OperatorHandle& op) {
  static const std::set<std::string_view> metadata_only{
      "aten::empty_like",  "aten::zeros_like", "aten::ones_like",     "aten::full_like",
      "aten::new_empty",   "aten::new_zeros",  "aten::new_ones",      "aten::new_full",
      "aten::is_pinned",   "aten::detach_",    "aten::record_stream", "aten::requires_grad_",
      "aten::t_",          "aten::transpose_", "aten::squeeze_",      "aten::unsqueeze_",
      "aten::_unsafe_view"};
  // `numpy` and `tolist` call these, and then read the memory with no op.
  static const std::set<std::string_view> before_raw_reads{"aten::resolve_conj",
                                                           "aten::resolve_neg"};
  const std::string& name = op.operator_name().name;
  const c10::AliasInfo* alias = op.schema().arguments().front().alias_info();
  const bool is_view =
      op.operator_name().getNamespace() == "aten" && alias != nullptr && !alias->isWrite();
  return is_view ? before_raw_reads.count(name) == 0 : metadata_only.count(name) == 1;
}

void check(const c10::OperatorHandle& op, const c10::IValue& argument, bool is_first) {
  if (argument.isList()) {
    for (const c10::IValue& element : argument.toListRef()) {
      check(op, element, false);
    }
  } else if (argument.isTensor()) {
    c10::StorageImpl* storage = storage_of(argument.toTensor());
    if (storage != nullptr && core::is_claimed(start_of(*storage))) {
      const std::string tag(core::paused_tag_of(start_of(*storage)));
      TORCH_CHECK(tag.empty() || (is_first && spares_first_argument(op)),
                  "tms: ", op.operator_name().name, " got a tensor of tag \"", tag,
                  "\", which is paused; resume it first");
    }
  }
}

void check_and_run(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                   torch::jit::Stack* stack) {
  if (op.operator_name().getNamespace() != "tms") {
    const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
    for (const c10::IValue& argument : arguments) {
      check(op, argument, &argument == arguments.begin());
    }
  }
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey), stack);
}

}  // namespace

void enter_guard() {
  outer.push_back(c10::impl::tls_is_dispatch_key_included(kKey));
  c10::impl::tls_set_dispatch_key_included(kKey, true);
  core::raise_guard();
}

void exit_guard() {
  TORCH_CHECK(!outer.empty(), "tms: cannot exit a guard: this thread has not entered one");
  core::lower_guard();
  c10::impl::tls_set_dispatch_key_included(kKey, outer.back());
  outer.pop_back();
}

bool guard_if_requested() {
  const bool is_requested = checked(core::is_guard_requested);
  if (is_requested) {
    c10::impl::tls_set_dispatch_key_included(kKey, true);
  }
  return is_requested;
}

TORCH_LIBRARY_IMPL(_, TESTING_ONLY_GenericMode, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&check_and_run>());
  try {
    guard_if_requested();
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): every pause reports the value.
  }
}

}  // namespace tms
