/// Changing what a pause does to tensors that exist already.

#include "adopt.h"

#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>

#include <algorithm>

#include "cuda/support.h"
#include "scopes.h"
#include "storage.h"
#include "tag_allocator.h"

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

/// Why moving `storage` would break something, or null.
const char* obstacle(c10::StorageImpl& storage) {
  if (!core::paused_tag_of(start_of(storage), storage.nbytes()).empty()) {
    return "it is paused; resume it first";
  }
  return Weight::of(storage) != nullptr ? "it is offloaded; remove the offload first"
                                        : why_tied_to_address(storage);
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

/// Chooses the policy of each storage that `adopt` is given.
class PolicyChoice {
 public:
  PolicyChoice(std::string_view tag, std::optional<Backup> backup, std::optional<Retain> retain)
      : tag_(tag), backup_(backup), retain_(retain), of_tag_(core::backup_of_tag(text(tag))) {}

  /// Null for a storage that is in the tag and stays as it is.
  [[nodiscard]] std::optional<core::Policy> change(c10::StorageImpl& storage) const {
    const std::size_t start = start_of(storage);
    const bool is_in_tag = storage.nbytes() > 0 && core::tag_of(start) == rust::String(tag_);
    const core::Policy own = core::backup_at(start);
    const core::Policy usual = is_in_tag || of_tag_.backup == core::Backup::None ? own : of_tag_;
    const core::Backup backup = backup_ ? static_cast<core::Backup>(*backup_) : usual.backup;
    const bool retain = retain_ ? *retain_ == Retain::Yes : usual.retain && backup == usual.backup;
    const core::Policy chosen{backup, retain};
    const bool stays = is_in_tag && ((!backup_ && !retain_) || is_on_route(start, chosen));
    return stays ? std::nullopt : std::optional(chosen);
  }

  [[nodiscard]] bool is_on_route(std::size_t start, core::Policy policy) const {
    const auto backup = static_cast<Backup>(policy.backup);
    return core::is_on_route(start, *make_route(tag_, backup, Retain{policy.retain}));
  }

 private:
  std::string tag_;
  std::optional<Backup> backup_;
  std::optional<Retain> retain_;
  core::Policy of_tag_;
};

/// Moves `storage` to where this thread's region puts new tensors.
void move(c10::StorageImpl& storage) {
  const c10::DeviceGuard on_device(storage.device());
  c10::Allocator& allocator = allocator_for(storage.device_type());
  c10::DataPtr moved = allocator.allocate(storage.nbytes());
  require_in_heap(moved.get());
  wait_for(storage.device());
  allocator.copy_data(moved.get(), storage.data(), storage.nbytes());
  wait_for(storage.device());
  storage.set_data_ptr_noswap(std::move(moved));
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
  // Tensor.numpy() leaves this mark on memory that torch owns.
  if (storage.device().is_cpu() && storage.allocator() != nullptr && !storage.resizable()) {
    return "a NumPy array points at its memory; adopt a clone";
  }
  return nullptr;
}

at::Tensor view_of(const c10::Storage& storage, caffe2::TypeMeta dtype) {
  const c10::DispatchKeySet keys(
      c10::computeDispatchKey(std::nullopt, c10::kStrided, storage.device()));
  return at::detail::make_tensor<c10::TensorImpl>(c10::Storage(storage), keys, dtype);
}

c10::Device one_device(std::optional<c10::Device> device) {
  const c10::Device chosen =
      device.value_or(c10::Device(cuda::is_available() ? c10::kCUDA : c10::kCPU));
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
  const core::Policy policy = core::backup_of_tag(text(tag));
  const Region region(tag, static_cast<Backup>(policy.backup), Retain{policy.retain}, device);
  at::Tensor tensor = at::empty({count(len)}, at::device(device).dtype(at::kByte));
  require_in_heap(tensor.const_data_ptr());
  return tensor;
}

void adopt(c10::ArrayRef<at::Tensor> tensors, std::string_view tag, std::optional<Backup> backup,
           std::optional<Retain> retain) {
  // This makes the tag known, and keeps residencies from evicting it half way.
  const Region whole_call(tag, Backup::None, Retain::No, c10::kCPU);
  const PolicyChoice choice(tag, backup, retain);
  const std::vector<c10::StorageImpl*> storages = storages_of(tensors, "adopt");
  require_apart(storages);
  for (c10::StorageImpl* storage : storages) {
    const char* reason =
        storage->nbytes() > 0 && choice.change(*storage) ? obstacle(*storage) : nullptr;
    TORCH_CHECK_VALUE(reason == nullptr, "tms: cannot adopt a tensor of ", storage->nbytes(),
                      " bytes: ", reason);
  }
  bool left_cuda_cache = false;
  for (c10::StorageImpl* storage : storages) {
    const std::optional<core::Policy> policy = choice.change(*storage);
    if (policy && storage->nbytes() > 0) {
      const auto kind = static_cast<Backup>(policy->backup);
      const Region region(tag, kind, Retain{policy->retain}, storage->device());
      move(*storage);
      left_cuda_cache |= storage->device().is_cuda();
    }
    if (storage->resizable()) {
      resize_in_tag(*storage, tag, policy.value_or(core::backup_at(start_of(*storage))));
    }
  }
  if (left_cuda_cache) {
    cuda::empty_torch_cache();
  }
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
