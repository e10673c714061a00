#pragma once

#include <mutex>
#include <vector>

#include "cuda/accounts.h"
#include "cuda/forwarding.h"
#include "cuda/pools.h"

namespace tms::cuda {

/// Stands in front of torch's CUDA allocator, and takes what is allocated in a region.
class Allocator final : public Forwarding, core::Host {
 public:
  /// Never destroyed: tensors outlive static objects.
  static Allocator& get();

  Accounts& accounts() { return accounts_; }
  Pools& pools() { return pools_; }
  /// Readies a device for the core's first block there.
  void open(Index owner);
  void empty_torch_cache();
  /// Frees the tensors that torch has kept for other processes, which have let go since.
  static void collect_sent();
  /// As `take_block`, and in torch's statistics.
  void* from_core(size_t len, Index device, cudaStream_t stream,
                  const core::Route* route = nullptr);
  /// Lets the devices that have started reach the core's memory on `owner`, the first time.
  static void share_with_peers(Index owner);
  /// Frees a block, whether it is the core's or torch's.
  static void release(void* data);
  /// Whether this thread is inside torch's allocator, with a private pool open.
  [[nodiscard]] bool is_filling_a_pool() const noexcept override;

  c10::DataPtr allocate(size_t len) override;
  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override;
  void* raw_alloc(size_t len) override;
  void* raw_alloc_with_stream(size_t len, cudaStream_t stream) override;
  void raw_delete(void* data) override;
  using Forwarding::recordStream;
  void recordStream(const c10::DataPtr& data, c10::cuda::CUDAStream stream) override;
  void* getBaseAllocation(void* data, size_t* len) override;
  void emptyCache(Pool pool) override;

  double getMemoryFraction(Index device) override { return accounts_.fraction(device); }
  void setMemoryFraction(double fraction, Index device) override {
    accounts_.set_fraction(device, fraction);
  }
  caching::DeviceStats getDeviceStats(Index device) override { return accounts_.stats(device); }
  void resetAccumulatedStats(Index device) override { accounts_.reset_history(device); }
  void resetPeakStats(Index device) override { accounts_.reset_peaks(device); }
  caching::SnapshotInfo snapshot(Pool pool, bool traces) override;
  void attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) override;
  void attachAllocatorTraceTracker(caching::AllocatorTraceTracker tracker) override;

  void beginAllocateToPool(Index device, Pool pool,
                           std::function<bool(cudaStream_t)> filter) override;
  void endAllocateToPool(Index device, Pool pool) override { pools_.end(device, pool); }

  caching::ShareableHandle shareIpcHandle(void* data) override;
  std::shared_ptr<void> getIpcDevPtr(std::string handle) override;
  void enablePeerAccess(Index reader, Index owner) override;
  cudaError_t memcpyAsync(void* to, int to_device, const void* from, int from_device, size_t len,
                          cudaStream_t stream, bool p2p) override;

#ifdef TMS_HAS_annotateMemory
  void annotateMemory(const void* data, const std::string& metadata) override;
#endif
#ifdef TMS_HAS_allocateWithAddress
  c10::DataPtr allocateWithAddress(size_t len, void* start) override {
    return adopted(inner_.allocateWithAddress(len, start));
  }
#endif

 private:
  explicit Allocator(CUDAAllocator& inner) : Forwarding(inner), accounts_(inner), pools_(inner) {}
  friend void install();

  [[nodiscard]] c10::DeleterFnPtr inner_deleter() const;
  [[nodiscard]] c10::DataPtr adopted(c10::DataPtr data) const;

  c10::DataPtr from_torch(size_t len);
  template <typename Attempt>
  auto with_room(size_t len, const Attempt& attempt);
  void announce_out_of_memory(Index device, size_t len);
  void reclaim(std::int16_t device) const noexcept override;
  void settle() const noexcept override;
  void refresh_regions() const noexcept override;

  Accounts accounts_;
  Pools pools_;
  std::mutex mutex_;
  std::vector<caching::OutOfMemoryObserver> observers_;
};

}  // namespace tms::cuda
