/// Changing what a pause does to tensors that exist already.

#include "adopt/adopt.h"

#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/InferenceMode.h>
#include <malloc.h>

#include <algorithm>
#include <set>

#include "access/hold.h"
#include "access/storages.h"
#include "adopt/tag_allocator.h"
#include "base/storage.h"
#include "cuda/support.h"
#include "regions/scopes.h"

namespace tms {
namespace {

/// The storages that have memory or may be given some, for a caller that `verb`s them all or none.
std::vector<c10::StorageImpl*> storages_of(c10::ArrayRef<at::Tensor> tensors, const char* verb) {
  std::vector<c10::StorageImpl*> storages;
  for (const at::Tensor& tensor : tensors) {
    if (c10::StorageImpl* storage = storage_of(tensor)) {
      storages.push_back(storage);
    } else if (tensor.defined() && tensor.has_storage() && tensor.storage().nbytes() == 0 &&
               (tensor.storage().device().is_cpu() || tensor.storage().device().is_cuda())) {
      storages.push_back(tensor.storage().unsafeGetStorageImpl());
    } else {
      TORCH_CHECK_VALUE(!tensor.defined() || tensor.has_storage(), "tms: cannot ", verb, " a ",
                        tensor.layout(), " tensor; pass the dense tensors that it is made of");
    }
  }
  return storages;
}

/// Two storages over the same bytes, as `from_dlpack` makes, would part ways or dangle.
void require_apart(std::vector<c10::StorageImpl*> storages) {
  std::sort(storages.begin(), storages.end(), [](auto* a, auto* b) {
    return std::pair(start_of(*a), a) < std::pair(start_of(*b), b);
  });
  const auto overlap = [](auto* a, auto* b) {
    return a != b && start_of(*b) < start_of(*a) + a->nbytes();
  };
  TORCH_CHECK_VALUE(std::adjacent_find(storages.begin(), storages.end(), overlap) == storages.end(),
                    "tms: cannot adopt two storages that overlap; adopt a clone of one");
}

void require_in_heap(const void* data) {
  TORCH_CHECK(
      core::is_claimed(address(data)) && !core::is_in_segment(address(data)),
      "tms: cannot move a tensor into a tag while a memory pool or a graph capture is open");
}

void wait_for(c10::Device device) {
  if (device.is_cuda()) {
    cuda::synchronize(device.index());
  }
}

/// The policy that `storage` is to move to, or null if it is in the tag and stays as it is.
std::optional<core::Policy> change_of(c10::StorageImpl& storage, std::string_view tag,
                                      std::optional<Backup> backup, std::optional<Retain> retain) {
  const std::size_t start = start_of(storage);
  const bool is_in_tag =
      storage.nbytes() > 0 && core::tag_of(start) == rust::String(std::string(tag));
  if (is_in_tag && !backup && !retain) {
    return std::nullopt;
  }
  const core::Policy policy = policy_for(tag, backup, retain, start);
  const bool stays = is_in_tag && core::is_on_route(start, *make_route(tag, policy));
  return stays ? std::nullopt : std::optional(policy);
}

/// Moves `storage` to where this thread's region puts new tensors, and returns its old memory.
c10::DataPtr move(c10::StorageImpl& storage) {
  const c10::DeviceGuard on_device(storage.device());
  c10::Allocator& allocator = allocator_for(storage.device_type());
  c10::DataPtr moved = allocator.allocate(storage.nbytes());
  require_in_heap(moved.get());
  wait_for(storage.device());
  allocator.copy_data(moved.get(), storage.data(), storage.nbytes());
  wait_for(storage.device());
  c10::DataPtr old = storage.set_data_ptr(std::move(moved));
  access::note_storage(storage);
  return old;
}

}  // namespace

const char* why_tied_to_address(c10::StorageImpl& storage) {
  if (core::is_in_segment(start_of(storage))) {
    return "a CUDA graph depends on its address";
  }
  if (core::is_pinned(start_of(storage))) {
    return "it is pinned; unpin it first";
  }
  if (storage.received_cuda() || mapping_of(storage) == Mapping::Shared) {
    return "it is shared with a file or another process; adopt a clone";
  }
  return has_numpy_view(storage) ? "a NumPy array points at its memory; adopt a clone" : nullptr;
}

const char* why_not_adoptable(c10::StorageImpl& storage) {
  if (!core::paused_tag_of(start_of(storage), storage.nbytes()).empty()) {
    return "it is paused; resume it first";
  }
  return is_offloaded(storage) ? "it is offloaded; remove the offload first"
                               : why_tied_to_address(storage);
}

void trim_malloc() { malloc_trim(0); }

at::Tensor view_of(const c10::Storage& storage, caffe2::TypeMeta dtype) {
  const c10::DispatchKeySet keys(
      c10::computeDispatchKey(std::nullopt, c10::kStrided, storage.device()));
  return at::detail::make_tensor<c10::TensorImpl>(c10::Storage(storage), keys, dtype);
}

at::Tensor bytes_of(const c10::Storage& storage) {
  at::Tensor tensor = view_of(storage, caffe2::TypeMeta::Make<std::uint8_t>());
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous({count(storage.nbytes())});
  return tensor;
}

void set_storage(const at::Tensor& tensor, const c10::Storage& storage) {
  const c10::InferenceMode mode(tensor.is_inference());
  const at::Tensor moved = view_of(storage, tensor.dtype());
  moved.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                     tensor.storage_offset());
  moved._set_conj(tensor.is_conj());
  moved._set_neg(tensor.is_neg());
  tensor.set_data(moved);
}

c10::Device one_device(std::optional<c10::Device> device) {
  const c10::Device chosen = or_default(device);
  covered(chosen);
  if (chosen.is_cpu()) {
    return c10::kCPU;
  }
  const auto current = static_cast<c10::DeviceIndex>(cuda::start());
  const c10::DeviceIndex index = chosen.has_index() ? chosen.index() : current;
  cuda::open(index);
  return {c10::kCUDA, index};
}

at::Tensor empty_in_tag(std::string_view tag, c10::Device device, std::size_t len) {
  const Region region(tag, std::nullopt, std::nullopt, device);
  at::Tensor tensor = at::empty({count(len)}, at::device(device).dtype(at::kByte));
  require_in_heap(tensor.const_data_ptr());
  return tensor;
}

void adopt(c10::ArrayRef<at::Tensor> tensors, std::string_view tag, std::optional<Backup> backup,
           std::optional<Retain> retain,
           const std::function<void(c10::StorageImpl&, c10::DataPtr)>& on_moved) {
  const auto hold = access::hold(tensors, {std::string(tag)});
  const std::vector<c10::StorageImpl*> storages = storages_of(tensors, "adopt");
  require_apart(storages);
  std::vector<std::pair<c10::StorageImpl*, std::optional<core::Policy>>> changes;
  std::set<c10::StorageImpl*> seen;
  for (c10::StorageImpl* storage : storages) {
    if (seen.insert(storage).second) {
      const auto policy =
          changes.emplace_back(storage, change_of(*storage, tag, backup, retain)).second;
      const char* reason = storage->nbytes() > 0 && policy ? why_not_adoptable(*storage) : nullptr;
      TORCH_CHECK_VALUE(reason == nullptr, "tms: cannot adopt a tensor of ", storage->nbytes(),
                        " bytes: ", reason);
    }
  }
  if (backup) {
    make_route(tag, policy_for(tag, backup, retain));
  }
  std::set<c10::DeviceType> vacated;
  for (const auto& [storage, policy] : changes) {
    if (policy && storage->nbytes() > 0) {
      const PolicyRegion region(tag, *policy, storage->device());
      on_moved(*storage, move(*storage));
      vacated.insert(storage->device_type());
    }
    if (storage->resizable()) {
      resize_in_tag(*storage, tag, policy.value_or(core::backup_at(start_of(*storage))));
    }
  }
  for (const c10::DeviceType type : vacated) {
    type == c10::kCUDA ? cuda::empty_torch_cache() : trim_malloc();
  }
}

void adopt(c10::ArrayRef<at::Tensor> tensors, std::string_view tag, std::optional<Backup> backup,
           std::optional<Retain> retain) {
  adopt(tensors, tag, backup, retain, [](c10::StorageImpl& /*storage*/, c10::DataPtr /*old*/) {});
}

void adopt(c10::ArrayRef<at::Tensor> tensors, std::string_view tag, Backup backup, Retain retain) {
  adopt(tensors, tag, std::optional(backup), std::optional(retain));
}

void keep(c10::ArrayRef<at::Tensor> tensors) {
  for (c10::StorageImpl* storage : storages_of(tensors, "keep")) {
    checked([&] { core::keep(start_of(*storage), storage->nbytes()); });
    const std::string tag(core::tag_of(start_of(*storage)));
    if (storage->resizable() && is_resized_in_tag(*storage) && !tag.empty()) {
      resize_in_tag(*storage, tag, core::backup_at(start_of(*storage)));
    }
  }
}

}  // namespace tms
