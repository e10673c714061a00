/// Blocks for callers that know only addresses: other libraries, and torch's pluggable allocator.

#include "cuda/allocator.h"
#include "cuda/hidden.h"
#include "cuda/support.h"
#include "regions/callbacks.h"

namespace tms::cuda {

void* allocate_raw(std::size_t len, int device, CUstream_st* stream, const void* caller) {
  const int devices = static_cast<std::uint8_t>(c10::cuda::device_count());
  TORCH_CHECK_VALUE(0 <= device && device < devices, "tms: there is no cuda:", device, " among ",
                    devices, " devices");
  const auto index = static_cast<c10::DeviceIndex>(device);
  Allocator& allocator = Allocator::get();
  // While it fills a pool, torch holds its lock, and its `allocate` has refreshed the regions.
  if (!allocator.is_filling_a_pool()) {
    python::refresh_regions();
  }
  const bool is_hidden = core::is_routed(index) && is_workspace(caller);
  rust::Box<core::Route> route = is_hidden ? core::untagged_route() : core::current_route(index);
  if (allocator.is_filling_a_pool()) {
    Allocator::share_with_peers(index);
    return allocator.pools().bound_segment(std::move(route), index, stream, len);
  }

  TORCH_CHECK(!is_capturing(stream),
              "tms: memory that a graph captures needs a pool: allocate it before the capture, or "
              "use tms.graph with torch's own allocator");
  if (caching::get() != &allocator) {
    Allocator::share_with_peers(index);
    return pointer(take_block(index, stream, len, &*route).start);
  }
  start();
  return allocator.from_core(len, index, stream, &*route);
}

void free_raw(void* data) {
  if (core::is_in_segment(address(data))) {
    core::free_segment(address(data));
  } else if (core::is_claimed(address(data))) {
    Allocator::release(data);
  }
}

}  // namespace tms::cuda
