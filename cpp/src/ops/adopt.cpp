/// The private ops behind Python's `adopt`, which follows a module after the call.

#include "adopt/adopt.h"

#include <torch/csrc/autograd/variable.h>

#include <map>

#include "base/storage.h"
#include "cuda/support.h"
#include "ops/define.h"
#include "regions/scopes.h"

namespace tms::ops {
namespace {

struct OldMemory : torch::CustomClassHolder {
  c10::DataPtr data;
};

using Strays = std::vector<std::tuple<at::Tensor, std::string>>;

void add_if_stray(const at::Tensor& tensor, Strays& strays) {
  if (tensor.defined() && tensor.is_sparse()) {
    add_if_stray(tensor._indices(), strays);
    add_if_stray(tensor._values(), strays);
  }
  c10::StorageImpl* storage = storage_of(tensor);
  if (storage != nullptr && !core::is_claimed(raw_address(*storage)) &&
      (storage->device().is_cpu() || storage->device().is_cuda())) {
    const char* obstacle = why_not_adoptable(*storage);
    strays.emplace_back(tensor, obstacle != nullptr ? obstacle : "");
  }
}

Strays find_strays(at::TensorList tensors) {
  Strays strays;
  for (const at::Tensor& tensor : tensors) {
    add_if_stray(tensor, strays);
    if (tensor.requires_grad() && tensor.is_leaf()) {
      add_if_stray(tensor.grad(), strays);
    }
  }
  return strays;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tms, library) {
  library.class_<OldMemory>("_OldMemory");
  const std::string memory = "__torch__.torch.classes.tms._OldMemory";
  define(library, "_old_memory() -> " + memory, [] { return c10::make_intrusive<OldMemory>(); });
  define(library,
         "_adopt(Tensor[] tensors, str tag, str? backup, bool? retain, int[] storages, " + memory +
             "[] keepers) -> ()",
         [](at::TensorList tensors, Name tag, MaybeName backup, std::optional<bool> retain,
            c10::IntArrayRef storages, const c10::List<c10::intrusive_ptr<OldMemory>>& keepers) {
           std::map<std::size_t, c10::intrusive_ptr<OldMemory>> by_storage;
           for (std::size_t index = 0; index < storages.size(); ++index) {
             by_storage[storages[index]] = keepers.get(index);
           }
           adopt(tensors, tag, parse_backup(backup), retain_of(retain),
                 [&](c10::StorageImpl& storage, c10::DataPtr old) {
                   if (const auto kept = by_storage.find(address(&storage));
                       kept != by_storage.end()) {
                     kept->second->data = std::move(old);
                   }
                 });
         });
  define(library, "_find_strays(Tensor[] tensors) -> ((Tensor, str)[])", &find_strays,
         MetaTensors::Accepted);
  define(library, "_is_in_autograd(Tensor tensor) -> bool", [](const at::Tensor& tensor) {
    return !tensor.is_leaf() || torch::autograd::impl::try_get_grad_accumulator(tensor) != nullptr;
  });
  take_views_as_they_are(library, "_is_in_autograd");
  define(library, "_captures() -> int", [] { return cuda::captures(); });
  take_views_as_they_are(library, "_adopt");
  take_views_as_they_are(library, "_find_strays");
}

}  // namespace tms::ops
