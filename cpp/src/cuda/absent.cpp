#include "cuda/support.h"

namespace tms::cuda {
namespace {

[[noreturn]] void refuse() {
  TORCH_CHECK(false,
              "tms: CUDA is not usable: this build is CPU-only. Build tms against a CUDA build of "
              "torch, or pass device=\"cpu\"");
}

}  // namespace

bool is_available() { return false; }
std::int64_t captures() { return 0; }
void before_switch() {}
void empty_torch_cache() {}
std::vector<std::int16_t> started_devices() { return {}; }

void require_allocator(c10::DeviceIndex /*device*/) { refuse(); }
std::int16_t start() { refuse(); }
void open(c10::DeviceIndex /*device*/) { refuse(); }
c10::DeleterFnPtr deleter() { refuse(); }
void synchronize(c10::DeviceIndex /*device*/) { refuse(); }
c10::Stream current_stream(c10::DeviceIndex /*device*/) { refuse(); }
bool is_capturing(c10::Stream /*stream*/) { refuse(); }
std::size_t handle_of(c10::Stream /*stream*/) { refuse(); }
std::size_t uncaptured_stream(c10::DeviceIndex /*device*/) { refuse(); }
bool is_pinned_by_torch(c10::StorageImpl& /*storage*/) { refuse(); }
DeviceStats device_stats(c10::DeviceIndex /*device*/) { refuse(); }
void free_raw(void* /*data*/) { refuse(); }
void* allocate_raw(std::size_t /*len*/, int /*device*/, CUstream_st* /*stream*/,
                   const void* /*caller*/) {
  refuse();
}
void exit_graph_region() { refuse(); }
bool pool_discards(c10::MempoolId_t /*pool*/) { refuse(); }
void substitute_pool(c10::MempoolId_t /*asked*/, c10::MempoolId_t /*got*/) { refuse(); }

void enter_graph_region(std::string_view /*tag*/, rust::Box<core::Route> /*route*/,
                        c10::MempoolId_t /*pool*/) {
  refuse();
}

}  // namespace tms::cuda
