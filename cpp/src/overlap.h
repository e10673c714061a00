/// Computing with tensors while their resume goes on. These do nothing unless an `Overlap` is open.
#pragma once

#include <ATen/core/Tensor.h>

namespace tms::overlap {

/// Holds the current stream until `tensor` has arrived, and notes its place in the order of use.
void before_use(const at::Tensor& tensor);

/// Holds the current streams until all the tags of this thread's `Overlap`s have arrived.
void before_any_use();

}  // namespace tms::overlap
