#include "checkpoint/load.h"
#include "cuda/support.h"
#include "ops/define.h"
#include "storage.h"

namespace tms::ops {
namespace {

TensorDict dict(const NamedTensors& tensors) {
  TensorDict entries;
  for (const auto& [name, tensor] : tensors) {
    entries.insert(name, tensor);
  }
  return entries;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tms, library) {
  define(library,
         "load(str path, str tag, Device? device=None, bool paused=False) -> Dict(str, Tensor)",
         [](Name path, Name tag, MaybeDevice device, bool paused) {
           return dict(load(path, tag, {device, paused}));
         });
  define(library, "save(Dict(str, Tensor) tensors, str path, bool packed=False) -> ()",
         [](const TensorDict& tensors, Name path, bool packed) {
           save(named(tensors), path, Packed{packed});
         });

  define(library, "_place_checkpoint(str path, str tag, Device? device) -> Dict(str, Tensor)",
         [](Name path, Name tag, MaybeDevice device) {
           return dict(place_checkpoint(path, tag, device));
         });
  define(library, "_preload_around(str tag, Tensor[] tensors) -> ()",
         [](Name tag, at::TensorList tensors) {
           std::vector<core::Span> spans;
           for (const at::Tensor& tensor : tensors) {
             if (c10::StorageImpl* storage = storage_of(tensor)) {
               spans.push_back({start_of(*storage), storage->nbytes()});
             }
           }
           cuda::before_switch();
           checked([&] { core::preload_around(text(tag), {spans.data(), spans.size()}); });
         });
  take_views_as_they_are(library, "_preload_around");
  define(library, "_convert_checkpoint(str source, str target, bool packed) -> ()",
         [](Name source, Name target, bool packed) {
           checked([&] { core::convert_checkpoint(bytes(source), bytes(target), packed); });
         });
}

}  // namespace tms::ops
