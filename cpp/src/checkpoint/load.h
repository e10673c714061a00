#pragma once

#include <tms/tms.h>

namespace tms {

/// The first half of `load`. The tensors have their addresses, and are filled when `tag` is
/// resumed.
NamedTensors place_checkpoint(std::string_view path, std::string_view tag,
                              std::optional<c10::Device> device);

}  // namespace tms
