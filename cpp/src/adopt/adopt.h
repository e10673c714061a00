/// What `adopt`, `offload` and `load` need in order to give tensors memory in a tag.
#pragma once

#include <ATen/core/Tensor.h>
#include <tms/tms.h>

#include <string_view>

namespace tms {

/// What would break if `storage` moved, or null.
const char* why_tied_to_address(c10::StorageImpl& storage);

/// Why `adopt` would refuse to move `storage`, or null.
const char* why_not_adoptable(c10::StorageImpl& storage);

/// The public `adopt`, which gives each storage that it has moved to `on_moved`, with its old
/// memory.
void adopt(c10::ArrayRef<at::Tensor> tensors, std::string_view tag, std::optional<Backup> backup,
           std::optional<Retain> retain,
           const std::function<void(c10::StorageImpl&, c10::DataPtr)>& on_moved);

/// Gives the system the memory that CPU tensors have left in malloc's heap.
void trim_malloc();

/// An empty tensor over `storage`. Making it touches no memory, so the storage may be paused.
at::Tensor view_of(const c10::Storage& storage, caffe2::TypeMeta dtype);

/// All of `storage` as a tensor of bytes. The storage may be paused.
at::Tensor bytes_of(const c10::Storage& storage);

/// Makes `tensor` the same view of another storage, which may be paused or on another device.
void set_storage(const at::Tensor& tensor, const c10::Storage& storage);

/// Readies a device for the core's blocks, and returns it with its index. By default it is the
/// current GPU if there is one, and otherwise the CPU.
c10::Device one_device(std::optional<c10::Device> device);

/// `len` new bytes in `tag`, with the backup that the tag's tensors have.
at::Tensor empty_in_tag(std::string_view tag, c10::Device device, std::size_t len);

}  // namespace tms
