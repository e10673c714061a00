/// Finding the memory behind a tensor without touching it.
#pragma once

#include <ATen/EmptyTensor.h>
#include <ATen/MapAllocator.h>
#include <ATen/core/Tensor.h>
#include <dlfcn.h>

#include "base/bridge.h"
#include "offload/weight.h"

namespace tms {

/// Null for a tensor with no memory of its own: empty, sparse, meta, fake or a wrapper.
inline c10::StorageImpl* storage_of(const at::Tensor& tensor) {
  if (!tensor.defined()) {
    return nullptr;
  }
  c10::StorageImpl* storage = tensor.unsafeGetTensorImpl()->unsafe_storage().unsafeGetStorageImpl();
  return storage != nullptr && storage->_mutable_data_ptr_no_checks() ? storage : nullptr;
}

/// Where the storage points now, whether or not it is sealed.
inline std::size_t raw_address(c10::StorageImpl& storage) {
  return address(storage._mutable_data_ptr_no_checks().get());
}

/// For an offloaded weight this is its home, even while an op is reading it elsewhere.
inline std::size_t start_of(c10::StorageImpl& storage) {
  const std::size_t home = is_offloaded(storage) ? home_of(storage) : 0;
  return home != 0 ? home : raw_address(storage);
}

/// Whether the storage is an ordinary one in the core's memory.
inline bool is_in_heap(c10::StorageImpl& storage) {
  return core::is_claimed(raw_address(storage)) && !is_offloaded(storage);
}

/// `Tensor.numpy()` leaves this mark, for good, on memory that torch owns.
inline bool has_numpy_view(c10::StorageImpl& storage) {
  return storage.device().is_cpu() && storage.allocator() != nullptr && !storage.resizable();
}

/// The bytes from a tensor's first element to the end of its last.
struct Extent {
  std::size_t start = 0;
  std::size_t len = 0;

  bool operator<(const Extent& other) const {
    return std::pair(start, len) < std::pair(other.start, other.len);
  }
};

inline Extent whole_of(c10::StorageImpl& storage) { return {start_of(storage), storage.nbytes()}; }

/// `start` is 0 for a tensor that has no memory, or whose storage has been shrunk.
inline Extent extent_of(const at::Tensor& tensor) {
  const std::size_t width = tensor.itemsize();
  const std::size_t len = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), width);
  const std::size_t offset = tensor.storage_offset() * width;
  c10::StorageImpl* storage = storage_of(tensor);
  const bool is_there = storage != nullptr && offset + len <= storage->nbytes();
  return {is_there ? start_of(*storage) + offset : 0, len};
}

/// The memory that an op on `tensor` may touch. A nested tensor may touch all of its storage.
inline Extent memory_of(const at::Tensor& tensor) {
  c10::StorageImpl* storage = storage_of(tensor);
  if (storage == nullptr) {
    return {};
  }
  const Extent extent = tensor.is_nested() ? Extent{} : extent_of(tensor);
  return extent.start != 0 ? extent : whole_of(*storage);
}

/// The tag of `extent` if any of it is paused, and otherwise the empty string.
inline std::string paused_tag_of(Extent extent) {
  return std::string(core::paused_tag_of(extent.start, extent.len));
}

enum class Mapping : std::uint8_t { None, Private, Shared };

/// Whether torch has mapped the storage from a file or from shared memory.
inline Mapping mapping_of(c10::StorageImpl& storage) {
  const c10::DataPtr& data = storage._mutable_data_ptr_no_checks();
  if (const auto* mapping = at::MapAllocator::fromDataPtr(data)) {
    constexpr int kShared = at::ALLOCATOR_MAPPED_SHARED | at::ALLOCATOR_MAPPED_SHAREDMEM;
    return (mapping->flags() & kShared) != 0 ? Mapping::Shared : Mapping::Private;
  }
  // The file_system strategy lives in a library that only Python loads.
  Dl_info owner{};
  const auto* deleter = reinterpret_cast<const void*>(data.get_deleter());
  const bool is_foreign = storage.allocator() == nullptr && dladdr(deleter, &owner) != 0;
  return is_foreign && std::string_view(owner.dli_fname).find("libshm.") != std::string::npos
             ? Mapping::Shared
             : Mapping::None;
}

}  // namespace tms
