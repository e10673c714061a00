#include "cuda/support.h"

#include <ATen/Context.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/cuda/CUDAGuard.h>

#include <atomic>

#include "base/storage.h"
#include "cuda/allocator.h"
#include "regions/callbacks.h"

namespace tms::cuda {
namespace {

std::atomic<bool> was_ever_required{false};

void require_devices(c10::DeviceIndex device) {
  const c10::DeviceIndex count = c10::cuda::device_count();
  if (count == 0) {
    // The core can say why.
    checked([] { core::probe(0); });
  }
  TORCH_CHECK_VALUE(device < count && count > 0, "tms: there is no cuda:", std::max<int>(device, 0),
                    " among ", static_cast<int>(count), " devices");
}

/// Whether torch's pluggable allocator is `tms_malloc`. It does not say, so we look at a block.
bool is_plugged_in(CUDAAllocator& current) {
  if (current.name() != "pluggable") {
    return false;
  }
  static const bool is_ours = [&] {
    start();
    const Outside outside;
    return core::is_claimed(address(current.allocate(1).get()));
  }();
  return is_ours;
}

void require_installed() {
  CUDAAllocator* current = c10::cuda::CUDACachingAllocator::get();
  TORCH_CHECK(current == &Allocator::get() || is_plugged_in(*current), "tms: torch is using the \"",
              current->name(),
              "\" CUDA allocator, so nothing would be paused. tms needs the native one: remove "
              "backend:cudaMallocAsync from PYTORCH_ALLOC_CONF, and do not call "
              "change_current_allocator");
}

}  // namespace

bool is_available() { return c10::cuda::device_count() > 0; }

void require_allocator(c10::DeviceIndex device) {
  require_devices(device);
  require_installed();
  expect_allocator();
}

void expect_allocator() { was_ever_required = true; }

void before_switch() {
  if (was_ever_required) {
    require_installed();
    // The pluggable allocator does not tell us of captures.
    TORCH_CHECK(
        caching::get() == &Allocator::get() ||
            c10::cuda::currentStreamCaptureStatusMayInitCtx() == c10::cuda::CaptureStatus::None,
        "tms: a CUDA graph is being captured; try again when the capture has ended");
    Allocator::collect_sent();
    Allocator::get().pools().forget_failed_captures();
    Allocator::get().accounts().turn_to(Side::Tms);
  }
}

std::int16_t start() {
  require_devices(0);
  at::globalContext().lazyInitDevice(c10::kCUDA);
  return c10::cuda::current_device();
}

void open(c10::DeviceIndex device) {
  Allocator& allocator = Allocator::get();
  if (caching::get() != &allocator) {
    Allocator::share_with_peers(device);
  } else if (!allocator.accounts().is_open(device)) {
    allocator.open(device);
  }
}

c10::DeleterFnPtr deleter() {
  return caching::get() == &Allocator::get() ? &Allocator::release
                                             : +[](void* data) { give_block(data); };
}

std::vector<std::int16_t> started_devices() {
  std::vector<std::int16_t> started;
  // Counting the devices would start the driver.
  if (!caching::get()->initialized()) {
    return started;
  }
  for (c10::DeviceIndex device = 0; device < c10::cuda::device_count(); ++device) {
    if (c10::cuda::hasPrimaryContext(device)) {
      started.push_back(device);
    }
  }
  return started;
}

void synchronize(c10::DeviceIndex device) {
  const c10::cuda::CUDAGuard on_device(device);
  c10::cuda::device_synchronize();
}

void empty_torch_cache() {
  if (caching::get() == &Allocator::get()) {
    Allocator::get().empty_torch_cache();
  }
}

c10::Stream current_stream(c10::DeviceIndex device) {
  return c10::cuda::getCurrentCUDAStream(device);
}

bool is_capturing(c10::Stream stream) {
  return is_capturing(c10::cuda::CUDAStream(stream).stream());
}

std::size_t handle_of(c10::Stream stream) {
  return address(c10::cuda::CUDAStream(stream).stream());
}

std::size_t uncaptured_stream(c10::DeviceIndex device) {
  cudaStream_t stream = c10::cuda::getCurrentCUDAStream(device).stream();
  TORCH_CHECK(!is_capturing(stream), "tms: a backup cannot be read inside a CUDA graph capture");
  return address(stream);
}

bool is_pinned_by_torch(c10::StorageImpl& storage) {
  return !core::is_pinned(start_of(storage)) &&
         at::globalContext().isPinnedPtr(storage.data(), c10::kCUDA);
}

DeviceStats device_stats(c10::DeviceIndex device) {
  require_devices(device);
  const auto current = static_cast<c10::DeviceIndex>(start());
  device = device < 0 ? current : device;
  DeviceStats stats;
  std::tie(stats.free_bytes, stats.total_bytes) = Allocator::get().getMemoryInfo(device);
  stats.tms_bytes = count(core::held_on(device));
  if (caching::get() == &Allocator::get()) {
    const std::int64_t both = Allocator::get().getDeviceStats(device).reserved_bytes[0].current;
    stats.torch_bytes = std::max<std::int64_t>(both - stats.tms_bytes, 0);
  }
  stats.other_bytes = stats.total_bytes - stats.free_bytes - stats.tms_bytes - stats.torch_bytes;
  return stats;
}

void enter_graph_region(std::string_view tag, rust::Box<core::Route> route, c10::MempoolId_t pool) {
  start();
  TORCH_CHECK(caching::get() == &Allocator::get(),
              "tms: a pausable graph needs torch's own allocator");
  Allocator::get().pools().enter_graph_region(tag, std::move(route), pool);
}

std::int64_t captures() { return Allocator::get().pools().captures(); }

void exit_graph_region() { Pools::exit_graph_region(); }

bool pool_discards(c10::MempoolId_t pool) {
  start();
  return Allocator::get().pools().discards(pool);
}

void substitute_pool(c10::MempoolId_t asked, c10::MempoolId_t got) {
  Pools::substitute(asked, got);
}

}  // namespace tms::cuda
