#include <c10/core/RefcountedDeleter.h>
#include <tms/tms.h>

#include <mutex>

#include "base/storage.h"
#include "cuda/support.h"

namespace tms {
namespace {

/// Another owner of the storage's present memory, which stays if the storage is resized or shared.
c10::Storage owner_of(const c10::Storage& storage) {
  // Torch knows a mapping by its deleter, and never replaces one.
  return mapping_of(*storage.unsafeGetStorageImpl()) != Mapping::None
             ? storage
             : c10::newStorageImplFromRefcountedDataPtr(storage);
}

void unpin(const c10::Storage& memory) {
  const std::vector<std::int16_t> users = cuda::started_devices();
  checked([&] { core::unpin(address(memory.data()), {users.data(), users.size()}); });
}

/// Unpins `memories`, and those that could not be unpinned before, as during a graph capture.
void unpin_when_possible(std::vector<c10::Storage> memories) {
  static std::mutex mutex;
  static auto* const overdue = new std::vector<c10::Storage>;
  std::unique_lock lock(mutex);
  memories.insert(memories.end(), overdue->begin(), overdue->end());
  overdue->clear();
  lock.unlock();
  for (const c10::Storage& memory : memories) {
    try {
      unpin(memory);
    } catch (const std::exception&) {
      const std::scoped_lock relock(mutex);
      overdue->push_back(memory);
    }
  }
}

}  // namespace

class Pin::Hold : Scoped {
 public:
  explicit Hold(const c10::Storage& storage) : memory_(owner_of(storage)) {
    checked([&] { core::pin(cuda::start(), address(memory_.data()), memory_.nbytes()); });
  }

  ~Hold() {
    if (memory_) {
      unpin_when_possible({memory_});
    }
  }

  void release() {
    tms::unpin(memory_);
    memory_ = {};
  }

 private:
  c10::Storage memory_;
};

Pin pin(const at::Tensor& tensor) {
  TORCH_CHECK_VALUE(tensor.defined() && tensor.is_cpu() && tensor.has_storage(),
                    "tms: only a dense CPU tensor can be pinned");
  TORCH_CHECK_VALUE(
      !tag_of(tensor),
      "tms: cannot pin a tensor: it is in a tag, whose pause would take its pages away");
  cuda::start();
  unpin_when_possible({});
  Pin pin;
  c10::StorageImpl* storage = storage_of(tensor);
  if (storage != nullptr && storage->nbytes() > 0 && !cuda::is_pinned_by_torch(*storage)) {
    pin.hold_ = std::make_shared<Pin::Hold>(tensor.storage());
  }
  return pin;
}

void Pin::unpin() {
  if (hold_.use_count() == 1) {
    hold_->release();
  }
  hold_.reset();
}

}  // namespace tms
