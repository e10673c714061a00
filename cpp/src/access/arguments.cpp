#include "access/arguments.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <set>
#include <unordered_map>

namespace tms::access {
namespace {

/// Whether an op looks at nothing but the shape and type of its first argument. A view op that has
/// to copy, such as `contiguous`, does so through other ops, which are seen in their turn.
bool spares_first_argument(const c10::FunctionSchema& schema) {
  static const std::set<std::string_view> metadata_only{
      "aten::empty_like",   "aten::zeros_like", "aten::ones_like",  "aten::full_like",
      "aten::new_empty",    "aten::new_zeros",  "aten::new_ones",   "aten::new_full",
      "aten::detach_",      "aten::t_",         "aten::transpose_", "aten::requires_grad_",
      "aten::_unsafe_view", "aten::squeeze_",   "aten::unsqueeze_"};
  // `numpy` and `tolist` call these, and then read the memory with no op.
  static const std::set<std::string_view> before_raw_reads{"aten::resolve_conj",
                                                           "aten::resolve_neg"};
  const c10::Argument& first = schema.arguments().front();
  const c10::AliasInfo* alias = first.alias_info();
  const bool is_view = schema.operator_name().getNamespace() == "aten" && alias != nullptr &&
                       !alias->isWrite() && first.type()->kind() != c10::TypeKind::ListType;
  return is_view ? before_raw_reads.count(schema.name()) == 0
                 : metadata_only.count(schema.name()) == 1;
}

Access access_of(const c10::FunctionSchema& schema, std::size_t index) {
  const c10::Argument& argument = schema.arguments()[index];
  // This needs the tensor's address, although it leaves the contents alone.
  if (schema.name() == "aten::record_stream") {
    return Access::Read;
  }
  if (index == 0 && spares_first_argument(schema)) {
    return Access::None;
  }
  const c10::AliasInfo* alias = argument.alias_info();
  // The normalising ops do not declare that they update their statistics.
  const bool is_statistic = argument.name() == "running_mean" || argument.name() == "running_var";
  return is_statistic || (alias != nullptr && alias->isWrite()) ? Access::Write : Access::Read;
}

/// It is empty for what touches no memory: a range that is no op, an op of tms's own, and the op by
/// which `tensor.data = other` compares types.
std::vector<Access> accesses_of(const at::RecordFunction& op) {
  const std::optional<c10::OperatorName> name = op.operator_name();
  if (!name || name->getNamespace() == "tms" ||
      name->name == "aten::_has_compatible_shallow_copy_type") {
    return {};
  }
  const std::optional<c10::OperatorHandle> handle = c10::Dispatcher::singleton().findSchema(*name);
  std::vector<Access> accesses;
  for (std::size_t index = 0; handle && index < handle->schema().arguments().size(); ++index) {
    accesses.push_back(access_of(handle->schema(), index));
  }
  return accesses;
}

}  // namespace

Access Arguments::access(std::size_t index) {
  // An overload's name lies in its schema, and torch never frees the schemas of its own ops.
  thread_local std::unordered_map<const char*, std::vector<Access>> by_name;
  if (accesses_ == nullptr) {
    if (const auto known = by_name.find(op_.name()); known != by_name.end()) {
      accesses_ = &known->second;
    } else {
      uncached_ = accesses_of(op_);
      const bool lasts = !uncached_.empty() && std::string_view(op_.name()).rfind("aten::", 0) == 0;
      accesses_ = lasts ? &(by_name[op_.name()] = uncached_) : &uncached_;
    }
  }
  return index < accesses_->size() ? (*accesses_)[index] : Access::None;
}

}  // namespace tms::access
