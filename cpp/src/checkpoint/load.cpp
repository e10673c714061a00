#include "checkpoint/load.h"

#include <ATen/EmptyTensor.h>

#include "access/storages.h"
#include "adopt.h"
#include "callbacks.h"
#include "checkpoint/dtypes.h"
#include "cuda/support.h"
#include "scopes.h"
#include "tag_allocator.h"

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

}  // namespace

NamedTensors place_checkpoint(std::string_view path, std::string_view tag,
                              std::optional<c10::Device> device) {
  const c10::Device target = one_device(device);
  std::size_t stream = 0;
  if (target.is_cuda()) {
    stream = cuda::handle_of(cuda::current_stream(target.index()));
  }
  const rust::Vec<core::Stored> placed = checked(
      [&] { return core::place_checkpoint(bytes(path), text(tag), index_of(target), stream); });

  // Every block has its owner before anything can throw.
  std::vector<c10::Storage> storages;
  for (const core::Stored& stored : placed) {
    storages.emplace_back(c10::Storage::use_byte_size_t(), stored.len,
                          own_block(target, stored.start, stored.len),
                          &allocator_for(target.type()), true);
  }
  const core::Policy policy = policy_for(tag, std::nullopt, std::nullopt);
  NamedTensors tensors;
  for (std::size_t index = 0; index < placed.size(); ++index) {
    access::reseal(*storages[index].unsafeGetStorageImpl());
    resize_in_tag(*storages[index].unsafeGetStorageImpl(), tag, policy);
    tensors.emplace_back(std::string(placed[index].name),
                         tensor_of(placed[index], storages[index]));
  }
  return tensors;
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
