#include "regions/cpu_allocator.h"

#include <c10/core/CPUAllocator.h>

#include "access/observer.h"
#include "checkpoint/scratch.h"
#include "regions/callbacks.h"

namespace tms {
namespace {

void report(void* data, std::int64_t change) {
  if (c10::memoryProfilingEnabled()) {
    const core::Ledger ledger = core::ledger(kCpu, false);
    c10::reportMemoryUsageToProfiler(data, change, ledger.allocated[0].current,
                                     ledger.reserved[0].current, c10::kCPU);
  }
}

/// Stands in front of torch's CPU allocator, and takes what is allocated in a region.
class CpuAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(std::size_t len) override {
    access::throw_if_refused();
    const bool is_ours = len > 0 && may_be_in_a_region();
    const core::Block block = is_ours ? take_block(kCpu, nullptr, len) : core::Block{};
    void* data = pointer(block.start);
    if (data == nullptr) {
      data = allocate_scratch(len);
      return data != nullptr ? c10::DataPtr(data, data, &release, c10::kCPU)
                             : inner_->allocate(len);
    }
    report(data, count(block.len));
    return {data, data, &release, c10::kCPU};
  }

  [[nodiscard]] bool is_simple_data_ptr(const c10::DataPtr& data) const override {
    return data.get_deleter() == &release || inner_->is_simple_data_ptr(data);
  }

  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void* to, const void* from, std::size_t len) const override {
    default_copy_data(to, from, len);
  }

  /// Never destroyed: tensors outlive static objects.
  static CpuAllocator& get() {
    static auto* const allocator = new CpuAllocator;
    return *allocator;
  }

 private:
  /// Frees anyone's memory, because `raw_deallocate` has only the address to go by.
  static void release(void* data) {
    if (core::is_claimed(address(data))) {
      report(data, -count(give_block(data).len));
    } else if (!free_scratch(data)) {
      get().inner_->raw_deallocate(data);
    }
  }

  c10::Allocator* inner_ = c10::GetCPUAllocator();
};

[[gnu::constructor]] void install() { c10::SetCPUAllocator(&CpuAllocator::get()); }

}  // namespace

c10::DeleterFnPtr cpu_deleter() { return CpuAllocator::get().raw_deleter(); }

void require_cpu_allocator() {
  TORCH_CHECK(c10::GetCPUAllocator() == &CpuAllocator::get(),
              "tms: another CPU allocator has taken tms's place, so nothing would be paused");
}

}  // namespace tms
