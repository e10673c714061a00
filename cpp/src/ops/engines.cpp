/// The private ops behind the stand-in for torch_memory_saver and the back end for vLLM.

#include <ATen/ops/from_blob.h>
#include <c10/core/AllocatorConfig.h>

#include "base/storage.h"
#include "cuda/support.h"
#include "ops/define.h"

namespace tms::ops {
namespace {

/// The bytes of the tensor's whole storage, as they lie in its host backup.
std::optional<at::Tensor> view_backup(const at::Tensor& tensor) {
  c10::StorageImpl& storage = *tensor.storage().unsafeGetStorageImpl();
  const auto view = std::make_shared<rust::Box<core::View>>(
      checked([&] { return core::view_backup(start_of(storage)); }));
  if ((*view)->start() == 0) {
    return std::nullopt;
  }
  return at::from_blob(
      pointer((*view)->start()), {count(storage.nbytes())}, [view](void* /*data*/) {}, at::kByte);
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tms, library) {
  define(library, "_view_backup(Tensor tensor) -> Tensor?",
         [](const at::Tensor& tensor) { return view_backup(tensor); });
  take_views_as_they_are(library, "_view_backup");
  define(library, "_prefer_whole_blocks() -> ()", [] { core::prefer_whole_blocks(); });
  define(library, "_pool_discards(int[2] pool) -> bool",
         [](c10::IntArrayRef pool) { return cuda::pool_discards({pool.at(0), pool.at(1)}); });
  define(library, "_substitute_pool(int[2] asked, int[2] got) -> ()",
         [](c10::IntArrayRef asked, c10::IntArrayRef got) {
           cuda::substitute_pool({asked.at(0), asked.at(1)}, {got.at(0), got.at(1)});
         });
  define(library, "_allocator_settings() -> (str, bool)", [] {
    using Config = c10::CachingAllocator::AcceleratorAllocatorConfig;
    return std::tuple(Config::last_allocator_settings(), Config::use_expandable_segments());
  });
}

}  // namespace tms::ops
