/// Copying between tensors whose sources may be paused.
#pragma once

#include <ATen/core/Tensor.h>

#include <set>
#include <vector>

#include "access/seal.h"
#include "base/storage.h"

namespace tms {

struct Copy {
  at::Tensor source;
  at::Tensor target;
};

/// The tags of a swap that a copy runs beside. Its sources are leaving and its targets arriving.
using Switching = std::set<std::string>;

inline core::Contents contents_of(const at::Tensor& tensor) {
  const Extent extent = extent_of(tensor);
  return core::contents(extent.start, extent.len);
}

/// Whether the tensor has to be read through the core. A view whose own bytes are resident has to,
/// if its storage is sealed.
inline bool is_in_backup(const at::Tensor& tensor) {
  c10::StorageImpl* storage = storage_of(tensor);
  return contents_of(tensor) == core::Contents::Stored ||
         (storage != nullptr && access::is_sealed(*storage));
}

/// Why the tensor's bytes cannot be copied, as the end of a sentence about it, or null.
const char* flaw(const at::Tensor& tensor);

/// Why `source` cannot be copied into `target`, or the empty string if it can.
std::string obstacle(const Copy& copy, const Switching& switching = {});

/// Runs copies that have no obstacle. On a GPU they are queued on the target's current stream.
void run(const std::vector<Copy>& copies, const Switching& switching = {});

/// Waits for the copies that `run` has queued from backups, and frees their staging.
void finish(const std::vector<Copy>& copies);

/// The public `copy_state`, except that a dry run only throws for what does not match.
void copy_state(const NamedTensors& source, const NamedTensors& target, bool is_dry_run);

}  // namespace tms
