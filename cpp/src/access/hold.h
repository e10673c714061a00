/// Keeping tags as they are while one of tms's own calls uses their tensors.
#pragma once

#include <string>
#include <vector>

#include "base/storage.h"

namespace tms::access {

/// The addresses by which the core finds the tensors' tags.
inline std::vector<std::size_t> starts_of(c10::ArrayRef<at::Tensor> tensors) {
  std::vector<std::size_t> starts;
  for (const at::Tensor& tensor : tensors) {
    if (c10::StorageImpl* storage = storage_of(tensor)) {
      starts.push_back(start_of(*storage));
    }
  }
  return starts;
}

inline std::vector<at::Tensor> tensors_in(const NamedTensors& named) {
  std::vector<at::Tensor> tensors;
  for (const auto& [name, tensor] : named) {
    tensors.push_back(tensor);
  }
  return tensors;
}

/// Waits for the switches of the tensors' tags and of `tags`. Later switches wait until it is
/// destroyed.
inline rust::Box<core::Hold> hold(c10::ArrayRef<at::Tensor> tensors,
                                  const std::vector<std::string>& tags = {}) {
  const std::vector<std::size_t> starts = starts_of(tensors);
  return checked(
      [&] { return core::hold_tags(Names(tags).slice(), {starts.data(), starts.size()}); });
}

}  // namespace tms::access
