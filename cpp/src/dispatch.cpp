/// Ops are seen through a dispatcher fallback, on a key that only watching threads have set.

#include "dispatch.h"

#include <c10/core/impl/LocalDispatchKeySet.h>
#include <torch/library.h>

#include <set>

#include "overlap.h"
#include "scopes.h"
#include "storage.h"

namespace tms::dispatch {
namespace {

/// The one mode key that torch leaves unused.
constexpr auto kKey = c10::DispatchKey::TESTING_ONLY_GenericMode;

/// `tensor.data = other` calls this op, which looks only at the types of its two arguments.
constexpr std::string_view kAssignsData = "aten::_has_compatible_shallow_copy_type";

/// Whether the key was set before each `start_watching` of this thread's.
thread_local std::vector<bool> outer;

/// Whether an op looks at nothing but the shape and type of its first argument. A view op that has
/// to copy, such as `contiguous`, does so through other ops, which are seen in their turn.
bool spares_first_argument(const c10::OperatorHandle& op) {
  static const std::set<std::string_view> metadata_only{
      "aten::empty_like",   "aten::zeros_like", "aten::ones_like",     "aten::full_like",
      "aten::new_empty",    "aten::new_zeros",  "aten::new_ones",      "aten::new_full",
      "aten::is_pinned",    "aten::detach_",    "aten::record_stream", "aten::requires_grad_",
      "aten::t_",           "aten::transpose_", "aten::squeeze_",      "aten::unsqueeze_",
      "aten::_unsafe_view", kAssignsData};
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
    return;
  }
  // A sparse tensor or an object, such as packed quantized weights, hides the memory that it has.
  if (argument.isObject() || (argument.isTensor() && argument.toTensor().defined() &&
                              !argument.toTensor().has_storage())) {
    overlap::before_any_use();
  }
  const Extent memory = argument.isTensor() ? memory_of(argument.toTensor()) : Extent{};
  if (!core::is_claimed(memory.start) || (is_first && spares_first_argument(op))) {
    return;
  }
  overlap::before_use(argument.toTensor());
  if (Weight::of(*storage_of(argument.toTensor())) != nullptr) {
    // An offload waits for its resume, or refuses, by itself.
    return;
  }
  const std::string tag = paused_tag_of(memory);
  TORCH_CHECK(tag.empty(), "tms: ", op.operator_name().name, " got a tensor of tag \"", tag,
              "\", which is paused; resume it first");
}

void check_and_run(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                   torch::jit::Stack* stack) {
  if (op.operator_name().getNamespace() != "tms" && op.operator_name().name != kAssignsData) {
    const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
    for (const c10::IValue& argument : arguments) {
      check(op, argument, &argument == arguments.begin());
    }
  }
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, kKey), stack);
}

}  // namespace

Access access_of(const c10::OperatorHandle& op, std::size_t index) {
  const c10::Argument& argument = op.schema().arguments()[index];
  const std::string& name = op.operator_name().name;
  // These two need the tensor's address, although they leave its contents alone.
  if (name == "aten::is_pinned" || name == "aten::record_stream") {
    return Access::Read;
  }
  if (index == 0 && argument.type()->kind() != c10::TypeKind::ListType &&
      spares_first_argument(op)) {
    return Access::None;
  }
  const c10::AliasInfo* alias = argument.alias_info();
  // The normalising ops do not declare that they update their statistics.
  const bool is_statistic = argument.name() == "running_mean" || argument.name() == "running_var";
  return is_statistic || (alias != nullptr && alias->isWrite()) ? Access::Write : Access::Read;
}

void start_watching() {
  outer.push_back(c10::impl::tls_is_dispatch_key_included(kKey));
  c10::impl::tls_set_dispatch_key_included(kKey, true);
}

void stop_watching() {
  c10::impl::tls_set_dispatch_key_included(kKey, outer.back());
  outer.pop_back();
}

TORCH_LIBRARY_IMPL(_, TESTING_ONLY_GenericMode, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&check_and_run>());
  try {
    guard_if_requested();
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): every pause reports the value.
  }
}

}  // namespace tms::dispatch
