/// What `adopt` and `offload` both need in order to give a storage other memory.
#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>

namespace tms {

/// What would break if `storage` moved, or null.
const char* why_tied_to_address(c10::StorageImpl& storage);

/// `len` new bytes in `tag`, with the backup that the tag's tensors have.
at::Tensor empty_in_tag(std::string_view tag, c10::Device device, std::size_t len);

}  // namespace tms
