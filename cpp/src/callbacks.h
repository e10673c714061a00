/// Allocating and freeing in the core, with the user's callbacks around it.
#pragma once

#include <tms/tms.h>

#include "bridge.h"
#include "python.h"

namespace tms {

inline c10::Device device_at(std::int16_t index) {
  return index == kCpu ? c10::Device(c10::kCPU)
                       : c10::Device(c10::kCUDA, static_cast<c10::DeviceIndex>(index));
}

/// False if no thread is in a region. Otherwise this thread's regions are now up to date.
inline bool may_be_in_a_region() {
  return core::are_any_regions_open() && (python::refresh_regions(), true);
}

/// Whether a callback has made room and asks for the attempt after this one.
bool should_retry(const Shortage& shortage, int attempt);

/// Runs `call` until it does not run out of memory, or no callback wants it tried again.
template <typename Call, typename Describe>
auto retrying(const Call& call, const Describe& describe) {
  for (int attempt = 1;; ++attempt) {
    try {
      return call();
    } catch (const c10::OutOfMemoryError&) {
      if (!should_retry(describe(), attempt)) {
        throw;
      }
    }
  }
}

/// A block on `route`, or else on this thread's route. Null if it has none.
core::Block take_block(std::int16_t device, const void* stream, std::size_t len,
                       const core::Route* route = nullptr);

core::Freed give_block(void* data) noexcept;

}  // namespace tms
