#include "checkpoint/load.h"
#include "ops/define.h"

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
  define(library, "_convert_checkpoint(str source, str target, bool packed) -> ()",
         [](Name source, Name target, bool packed) {
           checked([&] { core::convert_checkpoint(bytes(source), bytes(target), packed); });
         });
}

}  // namespace tms::ops
