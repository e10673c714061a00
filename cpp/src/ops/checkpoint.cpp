#include "adopt.h"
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

/// Work that goes in steps. A step returns whether there is more to do.
using Job = Held<std::function<bool()>>;

template <typename Work, typename Step>
c10::intrusive_ptr<Job> job_of(Work work, Step step) {
  return c10::make_intrusive<Job>(
      [step, work = std::make_shared<Work>(std::move(work))] { return step(*work); });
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

  library.class_<Job>("_Job");
  const std::string job = "__torch__.torch.classes.tms._Job";
  define(library, "_step(" + job + " job) -> bool",
         [](const c10::intrusive_ptr<Job>& held) { return held->handle && held->handle(); });
  define(library, "_end(" + job + " job) -> ()",
         [](const c10::intrusive_ptr<Job>& held) { held->handle = nullptr; });
  define(library,
         "_begin_saving(Dict(str, Tensor) tensors, str path, bool packed, Dict(str, str) metadata) "
         "-> " +
             job,
         [](const TensorDict& tensors, Name path, bool packed,
            const c10::Dict<std::string, std::string>& metadata) {
           std::map<std::string, std::string> entries;
           for (const auto& entry : metadata) {
             entries.emplace(entry.key(), entry.value());
           }
           return job_of(Saving(named(tensors), path, Packed{packed}, entries),
                         [](Saving& saving) { return saving.step(); });
         });
  define(
      library, "_begin_converting(str source, str target, bool packed) -> " + job,
      [](Name source, Name target, bool packed) {
        return job_of(
            checked([&] { return core::begin_converting(bytes(source), bytes(target), packed); }),
            [](auto& conversion) { return checked([&] { return conversion->step(); }); });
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
