/// A CUDAAllocator that passes every call on.
///
/// A virtual that is missing here would compile, and quietly run the base class's stub;
/// `test_virtuals.py` compares the list with torch's. CMake defines a TMS_HAS_ macro for
/// each one that only some versions of torch have.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

namespace tms::cuda {

namespace caching = c10::cuda::CUDACachingAllocator;
using caching::CUDAAllocator;

class Forwarding : public CUDAAllocator {
 public:
  using Index = c10::DeviceIndex;
  using Pool = c10::MempoolId_t;

  explicit Forwarding(CUDAAllocator& inner) : inner_(inner) {}

  c10::DataPtr allocate(size_t len) override { return inner_.allocate(len); }
  [[nodiscard]] bool is_simple_data_ptr(const c10::DataPtr& data) const override {
    return inner_.is_simple_data_ptr(data);
  }
  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return inner_.raw_deleter(); }
  void copy_data(void* to, const void* from, size_t len) const override {
    inner_.copy_data(to, from, len);
  }
  void* raw_alloc(size_t len) override { return inner_.raw_alloc(len); }
  void* raw_alloc_with_stream(size_t len, cudaStream_t stream) override {
    return inner_.raw_alloc_with_stream(len, stream);
  }
  void raw_delete(void* data) override { inner_.raw_delete(data); }
  void recordStream(const c10::DataPtr& data, c10::cuda::CUDAStream stream) override {
    inner_.recordStream(data, stream);
  }
  void recordStream(const c10::DataPtr& data, c10::Stream stream) override {
    recordStream(data, c10::cuda::CUDAStream(stream));
  }
  void* getBaseAllocation(void* data, size_t* len) override {
    return inner_.getBaseAllocation(data, len);
  }

  void init(int devices) override { inner_.init(devices); }
  bool initialized() override { return inner_.initialized(); }
  std::string name() override { return inner_.name(); }
  void enable(bool value) override { inner_.enable(value); }
  [[nodiscard]] bool isEnabled() const override { return inner_.isEnabled(); }
  void emptyCache(Pool pool) override { inner_.emptyCache(pool); }

  double getMemoryFraction(Index device) override { return inner_.getMemoryFraction(device); }
  void setMemoryFraction(double fraction, Index device) override {
    inner_.setMemoryFraction(fraction, device);
  }
  std::pair<size_t, size_t> getMemoryInfo(Index device) override {
    return inner_.getMemoryInfo(device);
  }
  void cacheInfo(Index device, size_t* largest) override { inner_.cacheInfo(device, largest); }
  caching::DeviceStats getDeviceStats(Index device) override {
    return inner_.getDeviceStats(device);
  }
  void resetAccumulatedStats(Index device) override { inner_.resetAccumulatedStats(device); }
  void resetPeakStats(Index device) override { inner_.resetPeakStats(device); }
  caching::SnapshotInfo snapshot(Pool pool, bool traces) override {
    return inner_.snapshot(pool, traces);
  }
  std::vector<caching::StreamSegmentSize> getExpandableSegmentSizes(Index device) override {
    return inner_.getExpandableSegmentSizes(device);
  }

  void beginAllocateToPool(Index device, Pool pool,
                           std::function<bool(cudaStream_t)> filter) override {
    inner_.beginAllocateToPool(device, pool, std::move(filter));
  }
  void endAllocateToPool(Index device, Pool pool) override {
    inner_.endAllocateToPool(device, pool);
  }
  void releasePool(Index device, Pool pool) override { inner_.releasePool(device, pool); }
  int getPoolUseCount(Index device, Pool pool) override {
    return inner_.getPoolUseCount(device, pool);
  }
  void createOrIncrefPool(Index device, Pool pool,
                          std::shared_ptr<CUDAAllocator> segments) override {
    inner_.createOrIncrefPool(device, pool, std::move(segments));
  }
  void setUseOnOOM(Index device, Pool pool, bool use) override {
    inner_.setUseOnOOM(device, pool, use);
  }
  void setNoSplit(Index device, Pool pool) override { inner_.setNoSplit(device, pool); }
  bool checkPoolLiveAllocations(Index device, Pool pool,
                                const std::unordered_set<void*>& live) override {
    return inner_.checkPoolLiveAllocations(device, pool, live);
  }
  std::shared_ptr<caching::AllocatorState> getCheckpointState(Index device, Pool pool) override {
    return inner_.getCheckpointState(device, pool);
  }
  caching::CheckpointDelta setCheckpointPoolState(
      Index device, std::shared_ptr<caching::AllocatorState> state) override {
    return inner_.setCheckpointPoolState(device, std::move(state));
  }

  caching::ShareableHandle shareIpcHandle(void* data) override {
    return inner_.shareIpcHandle(data);
  }
  std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
    return inner_.getIpcDevPtr(std::move(handle));
  }
  void enablePeerAccess(Index device, Index owner) override {
    inner_.enablePeerAccess(device, owner);
  }
  cudaError_t memcpyAsync(void* to, int to_device, const void* from, int from_device, size_t len,
                          cudaStream_t stream, bool p2p) override {
    return inner_.memcpyAsync(to, to_device, from, from_device, len, stream, p2p);
  }

  bool isHistoryEnabled() override { return inner_.isHistoryEnabled(); }
  void recordHistory(bool enabled, caching::CreateContextFn recorder, size_t most,
                     caching::RecordContext when, bool clear,
                     const std::vector<std::string>& skip) override {
    inner_.recordHistory(enabled, recorder, most, when, clear, skip);
  }
  void recordAnnotation(const std::vector<std::pair<std::string, std::string>>& fields) override {
    inner_.recordAnnotation(fields);
  }
  void pushCompileContext(std::string& context) override { inner_.pushCompileContext(context); }
  void popCompileContext() override { inner_.popCompileContext(); }
  void setUserMetadata(const std::string& metadata) override { inner_.setUserMetadata(metadata); }
  std::string getUserMetadata() override { return inner_.getUserMetadata(); }
  void attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) override {
    inner_.attachOutOfMemoryObserver(std::move(observer));
  }
  void attachAllocatorTraceTracker(caching::AllocatorTraceTracker tracker) override {
    inner_.attachAllocatorTraceTracker(std::move(tracker));
  }

#ifdef TMS_HAS_markCaptureBegin
  void markCaptureBegin(Index device) override { inner_.markCaptureBegin(device); }
  void markCaptureEnd(Index device) override { inner_.markCaptureEnd(device); }
#endif
#ifdef TMS_HAS_isCaptureContext
  bool isCaptureContext(Index device) override { return inner_.isCaptureContext(device); }
#endif
#ifdef TMS_HAS_getContextForPointer
  std::shared_ptr<c10::GatheredContext> getContextForPointer(const void* data) override {
    return inner_.getContextForPointer(data);
  }
#endif
#ifdef TMS_HAS_supportsUserMetadata
  bool supportsUserMetadata() override { return inner_.supportsUserMetadata(); }
#endif
#ifdef TMS_HAS_annotateMemory
  void annotateMemory(const void* data, const std::string& metadata) override {
    inner_.annotateMemory(data, metadata);
  }
#endif
#ifdef TMS_HAS_attachOomRejectionObserver
  void attachOomRejectionObserver(caching::OomRejectionObserver observer) override {
    inner_.attachOomRejectionObserver(std::move(observer));
  }
#endif
#ifdef TMS_HAS_restoreExpandableSegment
  void restoreExpandableSegment(Index device, cudaStream_t stream, Pool pool, bool is_small,
                                size_t start, size_t reserved, size_t step,
                                caching::Expandable_Segments_Handle_Type type,
                                const std::vector<std::pair<size_t, size_t>>& mapped) override {
    inner_.restoreExpandableSegment(device, stream, pool, is_small, start, reserved, step, type,
                                    mapped);
  }
#endif
#ifdef TMS_HAS_allocateWithAddress
  c10::DataPtr allocateWithAddress(size_t len, void* start) override {
    return inner_.allocateWithAddress(len, start);
  }
#endif
#ifdef TMS_HAS_allocation_stream_info
  [[nodiscard]] std::optional<c10::AllocationStreamInfo> allocation_stream_info(
      const void* data) const override {
    return inner_.allocation_stream_info(data);
  }
#endif

 protected:
  CUDAAllocator& inner_;
};

}  // namespace tms::cuda
