/// The rows of an offloaded weight that an op's own arguments select.
#pragma once

#include "base/storage.h"

namespace tms {

/// What the op of this name reads of one weight, if that may be less than all of it. The caller has
/// the locks of the weights' sets, and has readied the other arguments for the current stream.
std::optional<std::pair<c10::StorageImpl*, core::Selection>> selection_of(
    std::string_view op, c10::ArrayRef<const c10::IValue> arguments);

/// The distance between the matrices of a tensor that is several of them, or else 0.
std::size_t row_of_stack(const at::Tensor& tensor);

}  // namespace tms
