#include "base/internals.h"
#include "offload/changes.h"
#include "offload/loans.h"
#include "ops/define.h"
#include "regions/scopes.h"

namespace tms::ops {

using HeldOffload = c10::intrusive_ptr<Held<Offload>>;

namespace {

struct HeldLoans : torch::CustomClassHolder {
  Loans loans;
};

/// The calling thread has the offloaded ones among the tensors on loan until it drops the result.
c10::intrusive_ptr<HeldLoans> lend(at::TensorList read, at::TensorList written) {
  auto held = c10::make_intrusive<HeldLoans>();
  for (const auto& [tensors, access] :
       {std::pair(read, access::Access::Read), std::pair(written, access::Access::Write)}) {
    for (const at::Tensor& tensor : tensors) {
      if (c10::StorageImpl* storage = storage_of(tensor);
          storage != nullptr && is_offloaded(*storage)) {
        held->loans.add(*storage, access);
        access::before_use(*storage);
      }
    }
  }
  held->loans.take("inductor::graph");
  return held;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tms, library) {
  library.class_<Held<Offload>>("Offload");
  const std::string handle = "__torch__.torch.classes.tms.Offload";
  const std::string self = "(" + handle + " offload";

  define(library,
         "offload(Tensor[] weights, int? budget_bytes, Tensor[] writable, str? tag=None, "
         "Device? device=None, str? backup=None) -> " +
             handle,
         [](at::TensorList weights, std::optional<std::int64_t> budget, at::TensorList writable,
            MaybeName tag, MaybeDevice device, MaybeName backup) {
           const auto kind = parse_backup(backup);
           return HeldOffload::make(offload(weights, budget, {tag, device, kind, writable.vec()}));
         });
  define(library, "offload_tag" + self + ") -> str",
         [](const HeldOffload& held) { return held->handle.tag(); });
  define(library, "offload_stats" + self + ") -> Dict(str, int)",
         [](const HeldOffload& held) { return figures(Internals::figures(held->handle)); });
  define(library, "offload_resize" + self + ", int? budget_bytes) -> ()",
         [](const HeldOffload& held, std::optional<std::int64_t> budget) {
           held->handle.resize(budget);
         });
  define(library, "offload_remove" + self + ") -> ()",
         [](const HeldOffload& held) { held->handle.remove(); });

  define(library, "_is_offloaded(Storage storage) -> bool",
         [](const c10::Storage& storage) { return is_offloaded(*storage.unsafeGetStorageImpl()); });
  define(library,
         "_offload_add" + self + ", Tensor[] weights, Tensor[] writable) -> ((Tensor, str)[])",
         [](const HeldOffload& held, at::TensorList weights, at::TensorList writable) {
           const std::shared_ptr<WeightSet> set = Internals::set(held->handle);
           return set ? add_members(set, weights, writable) : Excluded();
         });
  define(library, "_offload_make_room" + self + ", int[] weights, int[] writable) -> ()",
         [](const HeldOffload& held, c10::IntArrayRef weights, c10::IntArrayRef writable) {
           if (const std::shared_ptr<WeightSet> set = Internals::set(held->handle)) {
             make_room(*set, {weights.begin(), weights.end()}, {writable.begin(), writable.end()});
           }
         });
  define(library, "_require_writable(Tensor[] tensors) -> ()", [](at::TensorList tensors) {
    const PlannedWrites writes(tensors);
    for (const at::Tensor& tensor : tensors) {
      writes.require(tensor);
    }
  });
  library.class_<HeldLoans>("_Loans");
  define(library, "_lend(Tensor[] read, Tensor[] written) -> __torch__.torch.classes.tms._Loans",
         &lend);
  for (const char* op : {"offload", "_lend", "_offload_add", "_require_writable"}) {
    take_views_as_they_are(library, op);
  }
}

}  // namespace tms::ops
