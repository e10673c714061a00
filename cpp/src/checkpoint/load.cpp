#include "checkpoint/load.h"

#include <ATen/EmptyTensor.h>

#include <map>

#include "access/storages.h"
#include "adopt/adopt.h"
#include "adopt/tag_allocator.h"
#include "base/internals.h"
#include "checkpoint/dtypes.h"
#include "copy/copy.h"
#include "cuda/support.h"
#include "regions/callbacks.h"
#include "regions/scopes.h"

namespace tms {
namespace {

at::Tensor tensor_of(const core::Stored& stored, const c10::Storage& storage) {
  const std::string_view name(stored.dtype.data(), stored.dtype.size());
  const Dtype* dtype = find_dtype(&Dtype::name, name);
  std::vector<std::int64_t> sizes(stored.shape.begin(), stored.shape.end());
  const auto packing = count(dtype != nullptr ? dtype->packing : 1);
  const bool is_whole = packing == 1 || (!sizes.empty() && sizes.back() % packing == 0);
  const bool is_countable =
      std::all_of(sizes.begin(), sizes.end(), [](auto size) { return size >= 0; });
  TORCH_CHECK_VALUE(dtype != nullptr && is_whole && is_countable, "tms: cannot load \"",
                    std::string(stored.name), "\": torch has no ", name, " tensor of shape ",
                    c10::IntArrayRef(sizes));
  if (packing > 1) {
    sizes.back() /= packing;
  }
  at::Tensor tensor = view_of(storage, c10::scalarTypeToTypeMeta(dtype->type));
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  return tensor;
}

core::Destination destination(std::string_view tag, c10::Device device) {
  const std::size_t stream =
      device.is_cuda() ? cuda::handle_of(cuda::current_stream(device.index())) : 0;
  return {text(tag), index_of(device), stream};
}

/// Makes storages for paused blocks that have just been placed. A start of 0 is no block.
std::vector<c10::Storage> own(const std::vector<core::Span>& blocks, std::string_view tag,
                              c10::Device device) {
  // Every block has its owner before anything can throw.
  std::vector<c10::Storage> storages;
  storages.reserve(blocks.size());
  for (const auto [start, len] : blocks) {
    storages.emplace_back(c10::Storage::use_byte_size_t(), start != 0 ? len : 0,
                          own_block(device, start, start != 0 ? len : 0),
                          &allocator_for(device.type()), true);
  }
  const core::Policy policy = policy_for(tag, std::nullopt, std::nullopt);
  for (const c10::Storage& storage : storages) {
    access::reseal(*storage.unsafeGetStorageImpl());
    resize_in_tag(*storage.unsafeGetStorageImpl(), tag, policy);
  }
  return storages;
}

/// The tensors that are views of one storage.
struct Views {
  at::Tensor bytes;
  std::vector<at::Tensor> tensors;

  void move_to(const c10::Storage& storage) {
    for (const at::Tensor& tensor : std::exchange(tensors, {})) {
      set_storage(tensor, storage);
    }
    bytes.reset();
  }
};

std::vector<Views> by_storage(c10::ArrayRef<at::Tensor> tensors) {
  std::vector<Views> all;
  std::map<const c10::StorageImpl*, std::size_t> indices;
  for (const at::Tensor& tensor : tensors) {
    TORCH_CHECK_VALUE(flaw(tensor) == nullptr, "tms: cannot load a tensor that ", flaw(tensor));
    const auto [entry, is_new] =
        indices.try_emplace(tensor.storage().unsafeGetStorageImpl(), all.size());
    (is_new ? all.emplace_back(Views{bytes_of(tensor.storage()), {}}) : all[entry->second])
        .tensors.push_back(tensor);
  }
  return all;
}

using Place = rust::Vec<std::size_t> (*)(rust::Slice<const core::Span>, const core::Destination&);

/// Offers `place` the storages on the CPU that have yet to move, and moves those that it takes.
void move_paused(std::vector<Views>& all, Place place, std::string_view tag, c10::Device device) {
  std::vector<Views*> offered;
  std::vector<core::Span> spans;
  for (Views& views : all) {
    if (views.bytes.defined() && views.bytes.is_cpu() && views.bytes.numel() > 0) {
      offered.push_back(&views);
      spans.push_back({address(views.bytes.const_data_ptr()), views.bytes.nbytes()});
    }
  }
  const core::Destination to = destination(tag, device);
  const auto starts = checked([&] { return place({spans.data(), spans.size()}, to); });
  for (std::size_t index = 0; index < spans.size(); ++index) {
    spans[index].start = starts[index];
  }
  const std::vector<c10::Storage> storages = own(spans, tag, device);
  for (std::size_t index = 0; index < spans.size(); ++index) {
    if (starts[index] != 0) {
      offered[index]->move_to(storages[index]);
    }
  }
}

}  // namespace

NamedTensors place_checkpoint(std::string_view path, std::string_view tag,
                              std::optional<c10::Device> device) {
  const c10::Device target = one_device(device);
  const core::Destination to = destination(tag, target);
  const auto placed = checked([&] { return core::place_checkpoint(bytes(path), to); });
  std::vector<core::Span> blocks;
  for (const core::Stored& stored : placed) {
    blocks.push_back({stored.start, stored.len});
  }
  const std::vector<c10::Storage> storages = own(blocks, tag, target);
  NamedTensors tensors;
  for (std::size_t index = 0; index < placed.size(); ++index) {
    tensors.emplace_back(std::string(placed[index].name),
                         tensor_of(placed[index], storages[index]));
  }
  return tensors;
}

void move_loaded(c10::ArrayRef<at::Tensor> tensors, std::string_view tag, c10::Device device,
                 Others others) {
  const Outside outside;
  std::vector<Views> all = by_storage(tensors);
  move_paused(all, &core::place_mapped, tag, device);
  if (others == Others::Stay) {
    return;
  }
  if (others == Others::Stored) {
    for (Views& views : all) {
      views.bytes = views.bytes.defined() ? views.bytes.cpu() : views.bytes;
    }
    move_paused(all, &core::place_copies, tag, device);
  }
  for (Views& views : all) {
    if (views.bytes.defined()) {
      const std::size_t len = views.bytes.nbytes();
      views.move_to(len > 0 ? empty_in_tag(tag, device, len).copy_(views.bytes).storage()
                            : own({{0, 0}}, tag, device).front());
    }
  }
  trim_malloc();
}

Pending overwrite_async(std::string_view tag, c10::ArrayRef<at::Tensor> sources,
                        c10::ArrayRef<at::Tensor> targets, bool preloads) {
  std::vector<core::Copy> copies;
  for (std::size_t index = 0; index < targets.size(); ++index) {
    const Extent from = extent_of(sources.at(index));
    const Extent to = extent_of(targets[index]);
    TORCH_CHECK_VALUE(from.len == to.len && from.len == targets[index].nbytes(),
                      "tms: cannot load into a paused tensor whose elements have gaps or overlap; "
                      "resume it first");
    copies.push_back({from.start, to.start, from.len});
  }
  cuda::before_switch();
  return Internals::pending(checked(
      [&] { return core::overwrite_async(text(tag), {copies.data(), copies.size()}, preloads); }));
}

NamedTensors load(std::string_view path, std::string_view tag, const LoadOptions& options) {
  const auto is_known = [&] {
    const std::vector<std::string> known = tags();
    return std::binary_search(known.begin(), known.end(), tag);
  };
  const bool is_new = !is_known();
  try {
    NamedTensors tensors = place_checkpoint(path, tag, options.device);
    options.paused ? pause(tag) : resume(tag);
    return tensors;
  } catch (const c10::Error&) {
    if (is_new && is_known() && stats(tag).live_bytes == 0) {
      tms::remove(tag);
    }
    throw;
  }
}

}  // namespace tms
