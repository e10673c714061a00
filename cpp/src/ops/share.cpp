/// The private ops behind `share_state`, and behind a `copy_state` that takes its result.

#include "access/seal.h"
#include "base/storage.h"
#include "ops/define.h"

namespace tms::ops {
namespace {

struct RemoteStorages : torch::CustomClassHolder {
  std::optional<rust::Box<core::RemoteBlocks>> blocks;
};

using HeldRemoteStorages = c10::intrusive_ptr<RemoteStorages>;

/// The ticket of the storage's block, and the storage's offset within that block.
std::tuple<std::string, std::int64_t> export_storage(c10::StorageImpl& storage) {
  TORCH_CHECK_VALUE(!is_offloaded(storage), "tms: it is offloaded");
  TORCH_CHECK_VALUE(is_in_heap(storage), "tms: it is in no tag; adopt it first");
  const core::Export block = checked([&] { return core::export_block(raw_address(storage)); });
  return {std::string(block.ticket.begin(), block.ticket.end()), count(block.offset)};
}

/// The bytes of a storage of another process. It is sealed, so a copy reads it through the core.
at::Tensor remote_bytes(std::size_t start, std::int64_t len) {
  const c10::Storage storage({}, len, c10::DataPtr(pointer(start), c10::kCPU));
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(c10::Storage(storage),
                                                         c10::DispatchKeySet(c10::DispatchKey::CPU),
                                                         caffe2::TypeMeta::Make<std::uint8_t>());
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous({len});
  access::seal(*storage.unsafeGetStorageImpl(), "tms: the tensor is in another process");
  return tensor;
}

std::tuple<HeldRemoteStorages, std::vector<at::Tensor>> open_remote_storages(
    NameList tickets, c10::IntArrayRef devices, c10::IntArrayRef offsets, c10::IntArrayRef lens) {
  const std::vector<std::int16_t> indices(devices.begin(), devices.end());
  rust::Box<core::RemoteBlocks> blocks = checked([&] {
    return core::open_remote_blocks(Names(tickets).slice(), {indices.data(), indices.size()});
  });
  std::vector<at::Tensor> storages;
  for (const std::size_t start : checked([&] { return blocks->starts(); })) {
    storages.push_back(remote_bytes(start + offsets.at(storages.size()), lens.at(storages.size())));
  }
  const auto held = HeldRemoteStorages::make();
  held->blocks = std::move(blocks);
  return {held, storages};
}

/// Lets the owners go on. If the copy `is_complete`, it throws unless they have changed nothing.
void close_remote_storages(const HeldRemoteStorages& held, bool is_complete) {
  if (const auto blocks = std::exchange(held->blocks, std::nullopt); blocks && is_complete) {
    checked([&] { (*blocks)->verify(); });
  }
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tms, library) {
  library.class_<RemoteStorages>("_RemoteStorages");
  const std::string held = "__torch__.torch.classes.tms._RemoteStorages";
  define(
      library, "_export_storage(Storage storage) -> (str, int)",
      [](const c10::Storage& storage) { return export_storage(*storage.unsafeGetStorageImpl()); });
  define(library,
         "_open_remote_storages(str[] tickets, int[] devices, int[] offsets, int[] lens) -> (" +
             held + ", Tensor[])",
         &open_remote_storages);
  define(library, "_close_remote_storages(" + held + " storages, bool is_complete) -> ()",
         &close_remote_storages);
}

}  // namespace tms::ops
