/// Copying between tensors whose sources may be paused.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "storage.h"

namespace tms {

struct Copy {
  at::Tensor source;
  at::Tensor target;
};

inline core::Contents contents_of(const at::Tensor& tensor) {
  const Extent extent = extent_of(tensor);
  return core::contents(extent.start, extent.len);
}

/// Why the tensor's bytes cannot be copied, as the end of a sentence about it, or null.
const char* flaw(const at::Tensor& tensor);

/// Why `source` cannot be copied into `target`, or the empty string if it can.
std::string obstacle(const Copy& copy);

/// Runs copies that have no obstacle. On a GPU they are queued on the target's current stream.
void run(const std::vector<Copy>& copies);

/// Waits for the copies that `run` has queued from backups, and frees their staging.
void finish(const std::vector<Copy>& copies);

}  // namespace tms
