/// What the rest of the library needs of CUDA. A CPU-only build links absent.cpp instead.
#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/StorageImpl.h>
#include <c10/core/Stream.h>
#include <tms/tms.h>

#include <string_view>
#include <vector>

#include "base/bridge.h"

struct CUstream_st;

namespace tms::cuda {

bool is_available();

/// Throws unless there is such a device (any, if negative) and torch asks tms for its memory.
void require_allocator(c10::DeviceIndex device);

/// Makes each later switch fail if torch has replaced our allocator.
void expect_allocator();

/// Settles torch's statistics and limits before the core changes what is resident.
void before_switch();

/// Starts CUDA if need be, and returns the current device.
std::int16_t start();

/// Readies a device for blocks that the core places by itself, and `deleter` frees such a block.
void open(c10::DeviceIndex device);
c10::DeleterFnPtr deleter();

std::vector<std::int16_t> started_devices();
void synchronize(c10::DeviceIndex device);
void empty_torch_cache();
c10::Stream current_stream(c10::DeviceIndex device);
std::size_t handle_of(c10::Stream stream);
bool is_capturing(c10::Stream stream);
/// The handle of the current stream of `device`. It throws if that stream is being captured.
std::size_t uncaptured_stream(c10::DeviceIndex device);
bool is_pinned_by_torch(c10::StorageImpl& storage);

DeviceStats device_stats(c10::DeviceIndex device);

void* allocate_raw(std::size_t len, int device, CUstream_st* stream, const void* caller);
void free_raw(void* data);

void enter_graph_region(std::string_view tag, rust::Box<core::Route> route, c10::MempoolId_t pool);
void exit_graph_region();
/// How many graph captures have begun.
std::int64_t captures();
bool pool_discards(c10::MempoolId_t pool);
void substitute_pool(c10::MempoolId_t asked, c10::MempoolId_t got);

}  // namespace tms::cuda
