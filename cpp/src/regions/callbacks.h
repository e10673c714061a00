/// Allocating and freeing in the core, with the user's callbacks around it.
#pragma once

#include <tms/tms.h>

#include "base/bridge.h"
#include "base/python.h"

namespace tms {

inline c10::Device device_at(std::int16_t index) {
  return index == kCpu ? c10::Device(c10::kCPU)
                       : c10::Device(c10::kCUDA, static_cast<c10::DeviceIndex>(index));
}

/// False if no thread is in a region. Otherwise this thread's regions are now up to date.
inline bool may_be_in_a_region() {
  return core::are_any_regions_open() && (python::refresh_regions_in_allocator(), true);
}

/// An out-of-memory callback in the form of `tms_set_out_of_memory_callback`.
using RawRescuer = int (*)(const char* tag, std::size_t tag_size, int device, std::size_t size);

/// The result is empty for null.
Subscription subscribe(RawRescuer callback);

/// Whether an offload or a callback has made room, and asks for another attempt.
bool rescue(const Shortage& shortage) noexcept;

/// A block on `route`, or else on this thread's route. Null if it has none.
core::Block take_block(std::int16_t device, const void* stream, std::size_t len,
                       const core::Route* route = nullptr);

/// Takes over a block that the core has placed by itself, as torch's allocator for `device` would.
c10::DataPtr own_block(c10::Device device, std::size_t start, std::size_t len);

core::Freed give_block(void* data) noexcept;

}  // namespace tms
