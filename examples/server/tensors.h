/// Tensors as JSON: {"dtype": "int64", "shape": [1, 2], "data": [101, 102]}.
#pragma once

#include <ATen/core/Tensor.h>

#include <nlohmann/json.hpp>

/// CPU tensors. `limits` is null, or has an object for each tensor with any of a "dtype", a "min"
/// and "max" for the values, a "min_shape" and "max_shape", and "size_names". Sizes that have the
/// same name must be equal, in all the tensors.
std::vector<at::Tensor> tensors_from(const nlohmann::json& tensors, const nlohmann::json& limits);

nlohmann::json json_from(const at::Tensor& tensor);
