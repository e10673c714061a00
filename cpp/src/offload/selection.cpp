#include "offload/selection.h"

#include <ATen/SavedTensorHooks.h>
#include <ATen/TensorSubclassLikeUtils.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <limits>
#include <set>

#include "access/seal.h"

namespace tms {
namespace {

using Selected = std::optional<std::pair<c10::StorageImpl*, core::Selection>>;

bool is_weight(const at::Tensor& tensor) {
  c10::StorageImpl* storage = storage_of(tensor);
  return storage != nullptr && is_offloaded(*storage) && tensor.numel() > 0;
}

std::size_t bytes_spanned(const at::Tensor& tensor, std::size_t first_dimension) {
  return at::detail::computeStorageNbytes(tensor.sizes().slice(first_dimension),
                                          tensor.strides().slice(first_dimension),
                                          tensor.itemsize());
}

/// The tensor's own bytes, as a single row.
std::pair<c10::StorageImpl*, core::Selection> as_one_row(const at::Tensor& view) {
  core::Selection selection{};
  selection.start = view.storage_offset() * view.itemsize();
  selection.len = bytes_spanned(view, 0);
  selection.count = selection.rows = 1;
  return {storage_of(view), selection};
}

Selected rows_of(const at::Tensor& table, const at::Tensor& indices, core::Picks picks,
                 std::int64_t count) {
  c10::StorageImpl* storage = storage_of(indices);
  if (!is_weight(table) || table.dim() == 0 ||
      table.size(0) > std::numeric_limits<std::uint32_t>::max() || storage == nullptr ||
      is_offloaded(*storage) || access::is_sealed(*storage) || indices.is_neg() ||
      indices.device() != table.device() || !indices.is_non_overlapping_and_dense() ||
      extent_of(indices).start == 0) {
    return std::nullopt;
  }
  core::Selection selection{};
  selection.start = table.storage_offset() * table.itemsize();
  selection.stride = table.stride(0) * table.itemsize();
  selection.len = bytes_spanned(table, 1);
  selection.indices = extent_of(indices).start;
  selection.count = count;
  selection.rows = table.size(0);
  selection.picks = picks;
  return std::pair(storage_of(table), selection);
}

Selected by_numbers(const c10::IValue& table, const c10::IValue& numbers) {
  if (!numbers.isTensor() || !numbers.toTensor().defined()) {
    return std::nullopt;
  }
  const at::Tensor& indices = numbers.toTensor();
  const bool is_wide = indices.scalar_type() == at::kLong;
  if (!is_wide && indices.scalar_type() != at::kInt) {
    return std::nullopt;
  }
  return rows_of(table.toTensor(), indices, is_wide ? core::Picks::Int64 : core::Picks::Int32,
                 indices.numel());
}

/// The offsets give each matrix of the stack some of the inputs, or none.
Selected by_offsets(const at::Tensor& inputs, const at::Tensor& stack, const c10::IValue& offsets) {
  if (inputs.dim() != 2 || stack.dim() != 3 || !offsets.isTensor()) {
    return std::nullopt;
  }
  const at::Tensor& ends = offsets.toTensor();
  if (!ends.defined() || ends.scalar_type() != at::kInt ||
      ends.sizes() != stack.sizes().slice(0, 1)) {
    return std::nullopt;
  }
  return rows_of(stack, ends, core::Picks::Offsets, inputs.size(0));
}

/// These ops read nothing beyond their arguments' own elements, unlike `as_strided_copy`.
bool keeps_to_its_views(std::string_view op) {
  static const std::set<std::string_view> ops{
      "aten::linear", "aten::matmul",   "aten::mm",    "aten::addmm", "aten::bmm",
      "aten::mv",     "aten::_to_copy", "aten::copy_", "aten::clone", "aten::mul"};
  return ops.count(op) == 1;
}

Selected largest_view(c10::ArrayRef<const c10::IValue> arguments) {
  Selected largest;
  for (const c10::IValue& argument : arguments) {
    if (argument.isTensor() && is_weight(argument.toTensor())) {
      const auto view = as_one_row(argument.toTensor());
      const bool is_slice = view.second.len <= view.first->nbytes() / 2;
      largest = is_slice && (!largest || view.second.len > largest->second.len) ? view : largest;
    }
  }
  return largest;
}

/// A mode, a subclass or a hook runs inside the op, and could read any row.
bool is_intercepted(c10::ArrayRef<const c10::IValue> arguments) {
  const auto is_subclass = [](const c10::IValue& value) {
    return value.isTensor() && value.toTensor().defined() &&
           at::isTensorSubclassLike(value.toTensor());
  };
  const auto has_subclass = [&](const c10::IValue& value) {
    return value.isList()
               ? std::any_of(value.toListRef().begin(), value.toListRef().end(), is_subclass)
               : is_subclass(value);
  };
  return std::any_of(arguments.begin(), arguments.end(), has_subclass) ||
         (c10::GradMode::is_enabled() && at::SavedTensorDefaultHooks::get_hooks());
}

Selected find_selection(std::string_view op, c10::ArrayRef<const c10::IValue> arguments) {
  if (op == "aten::embedding" || op == "aten::embedding_bag") {
    return by_numbers(arguments[0], arguments[1]);
  }
  if (op == "aten::index_select" && arguments[1].isInt() && arguments[1].toInt() == 0) {
    return by_numbers(arguments[0], arguments[2]);
  }
  if (op == "aten::index" && arguments[0].isTensor() && arguments[1].isList() &&
      !arguments[1].toListRef().empty()) {
    return by_numbers(arguments[0], arguments[1].toListRef()[0]);
  }
  if (op == "aten::_grouped_mm") {
    return by_offsets(arguments[0].toTensor(), arguments[1].toTensor(), arguments[2]);
  }
  return keeps_to_its_views(op) ? largest_view(arguments) : std::nullopt;
}

}  // namespace

Selected selection_of(std::string_view op, c10::ArrayRef<const c10::IValue> arguments) {
  const Selected selected = find_selection(op, arguments);
  return selected && !is_intercepted(arguments) ? selected : std::nullopt;
}

std::size_t row_of_stack(const at::Tensor& tensor) {
  const bool is_stack = tensor.dim() == 3 && tensor.storage_offset() == 0;
  const std::size_t row = is_stack ? tensor.stride(0) * tensor.itemsize() : 0;
  return is_stack && row * tensor.size(0) == tensor.storage().nbytes() ? row : 0;
}

}  // namespace tms
