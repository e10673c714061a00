/// The private ops through which Python asks what must happen before a tensor is used.

#include "access/graphs.h"
#include "access/methods.h"
#include "access/seal.h"
#include "access/storages.h"
#include "adopt/adopt.h"
#include "ops/define.h"
#include "overlap/overlap.h"

namespace tms::ops {
namespace {

struct Graph : torch::CustomClassHolder {
  access::GraphUses uses;
};

using HeldGraph = c10::intrusive_ptr<Graph>;

/// The address to show for a storage that a kernel could not use as it is, with its tag and whether
/// there is memory at that address. It is all empty for any other storage.
std::tuple<std::int64_t, std::string, bool> before_raw_use(c10::StorageImpl& storage) {
  if (!core::is_claimed(raw_address(storage))) {
    return {};
  }
  access::before_use(storage);
  const std::size_t start = start_of(storage);
  if (const std::size_t visible = visible_address(storage); visible != 0) {
    const bool has_memory = visible != start || storage.device().is_cpu();
    return {count(visible), std::string(core::tag_of(start)), has_memory};
  }
  if (access::is_sealed(storage)) {
    return {count(start), std::string(core::tag_of(start)), false};
  }
  return {};
}

/// Lets torch send a paused storage to another process, or ends that.
///
/// The receiver's request restores the pages of a CUDA storage. A CPU storage leaves its tag when
/// it is shared, so it does that here, straight from its backup.
void open_for_sharing(const c10::Storage& storage, bool is_open) {
  c10::StorageImpl& impl = *storage.unsafeGetStorageImpl();
  if (impl.device().is_cuda()) {
    access::set_sealed(impl, !is_open);
  } else if (is_open) {
    const at::Tensor copy = read_backup(bytes_of(storage));
    impl.set_data_ptr_noswap(copy.storage().set_data_ptr({nullptr, impl.device()}));
  }
}

void define_storages(torch::Library& library) {
  define(library, "_define_hook(int definition, int handler, int trigger) -> ()",
         [](std::int64_t definition, std::int64_t handler, std::int64_t trigger) {
           access::define_hook(pointer(definition), pointer(handler),
                               static_cast<access::Trigger>(trigger));
         });
  define(
      library, "_before_raw_use(Storage storage) -> (int, str, bool)",
      [](const c10::Storage& storage) { return before_raw_use(*storage.unsafeGetStorageImpl()); });
  define(library, "_is_sealed(Storage storage) -> bool", [](const c10::Storage& storage) {
    access::before_use(*storage.unsafeGetStorageImpl());
    return access::is_sealed(*storage.unsafeGetStorageImpl());
  });
  define(library, "_before_use(Tensor[] tensors) -> ()", [](at::TensorList tensors) {
    for (const at::Tensor& tensor : tensors) {
      if (c10::StorageImpl* storage = storage_of(tensor);
          storage != nullptr && core::is_claimed(raw_address(*storage))) {
        access::before_use(*storage);
      }
    }
  });
  take_views_as_they_are(library, "_before_use");
  define(library, "_has_memory(Storage storage) -> bool", [](const c10::Storage& storage) {
    return raw_address(*storage.unsafeGetStorageImpl()) != 0;
  });
  define(library, "_paused_tag(Storage storage) -> str", [](const c10::Storage& storage) {
    c10::StorageImpl& impl = *storage.unsafeGetStorageImpl();
    return is_in_heap(impl) ? paused_tag_of(whole_of(impl)) : "";
  });
  define(library, "_note_storage(Storage storage) -> ()", [](const c10::Storage& storage) {
    access::note_storage(*storage.unsafeGetStorageImpl());
  });
  define(library, "_note_export(Storage storage) -> ()",
         [](const c10::Storage& storage) { access::note_export(*storage.unsafeGetStorageImpl()); });
  define(library, "_free_storage(Storage storage) -> ()", [](const c10::Storage& storage) {
    storage.set_data_ptr_noswap({nullptr, storage.device()});
    storage.set_nbytes(0);
  });
  define(library, "_take_search_request() -> bool", [] { return access::take_search_request(); });
  define(library, "_open_for_sharing(Storage storage, bool is_open) -> ()",
         [](const c10::Storage& storage, bool is_open) { open_for_sharing(storage, is_open); });
}

void define_graphs(torch::Library& library) {
  library.class_<Graph>("_GraphUses");
  const std::string uses = "__torch__.torch.classes.tms._GraphUses";
  define(library, "_begin_capture() -> " + uses, [] { return HeldGraph::make(); });
  define(library, "_end_capture(" + uses + " uses) -> bool",
         [](const HeldGraph& held) { return held->uses.end_capture(); });
  define(library, "_before_replay(" + uses + " uses) -> ()",
         [](const HeldGraph& held) { held->uses.before_replay(); });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tms, library) {
  define_storages(library);
  define(library, "_enter_leased_overlap(str[] tags) -> ()",
         [](NameList tags) { overlap::enter(tags, std::nullopt); });
  define_graphs(library);
}

}  // namespace tms::ops
