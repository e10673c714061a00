#include "adopt/adopt.h"
#include "checkpoint/load.h"
#include "checkpoint/save.h"
#include "checkpoint/scratch.h"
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

void define_loading(torch::Library& library) {
  define(library,
         "load(str path, str tag, Device? device=None, bool paused=False) -> Dict(str, Tensor)",
         [](Name path, Name tag, MaybeDevice device, bool paused) {
           return dict(load(path, tag, {device, paused}));
         });
  define(library, "_place_checkpoint(str path, str tag, Device? device) -> Dict(str, Tensor)",
         [](Name path, Name tag, MaybeDevice device) {
           return dict(place_checkpoint(path, tag, device));
         });
  define(library, "_one_device(Device? device) -> Device", &one_device);
  define(library, "_move_loaded(Tensor[] tensors, str tag, Device device, int others) -> ()",
         [](at::TensorList tensors, Name tag, c10::Device device, std::int64_t others) {
           move_loaded(tensors, tag, device, static_cast<Others>(others));
         });
  take_views_as_they_are(library, "_move_loaded");
  define(library, "_use_scratch_files(int region, bool is_on) -> ()", &use_scratch_files);
}

void define_writing(torch::Library& library) {
  define(library, "save(Dict(str, Tensor) tensors, str path, bool packed=False) -> ()",
         [](const TensorDict& tensors, Name path, bool packed) {
           save(named(tensors), path, Packed{packed});
         });
  define(library, "_require_all_shards(str folder) -> ()",
         [](Name folder) { checked([&] { core::require_all_shards(bytes(folder)); }); });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tms, library) {
  define_loading(library);
  define_writing(library);
}

}  // namespace tms::ops
