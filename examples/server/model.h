/// A loaded model of either format. Its weights come from torch's allocator, so a region has them.
#pragma once

#include <ATen/core/ivalue.h>

#include <filesystem>
#include <functional>
#include <nlohmann/json.hpp>

struct Model {
  std::function<c10::IValue(const std::vector<at::Tensor>&)> forward;
  /// One entry for each input, as `tensors_from` takes them, or null.
  nlohmann::json limits;
};

/// The limits are the archive's extra file "limits.json".
Model load_torchscript(const std::filesystem::path& path, c10::Device device);

/// Loads an AOTInductor package that `threads` threads may run at once. The limits are the entry
/// "limits" of its metadata.
Model load_package(const std::filesystem::path& path, c10::Device device, std::size_t threads);
