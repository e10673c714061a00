/// The private ops for work that Python takes in steps, between which it handles signals.

#include "access/hold.h"
#include "adopt/adopt.h"
#include "checkpoint/save.h"
#include "ops/define.h"
#include "overlap/overlap.h"

namespace tms::ops {
namespace {

/// How long a step waits for the lease of a pass.
constexpr double kWaitSeconds = 0.05;

/// A step returns whether there is more to do. A job keeps what it has taken until it is ended.
using Job = Held<std::function<bool()>>;

template <typename Work, typename Step>
c10::intrusive_ptr<Job> job_of(Work work, Step step) {
  return c10::make_intrusive<Job>(
      [step, work = std::make_shared<Work>(std::move(work))] { return step(*work); });
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(tms, library) {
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
  define(library, "_begin_hold(Storage storage) -> " + job, [](const c10::Storage& storage) {
    return job_of(access::hold(bytes_of(storage)), [](auto& /*hold*/) { return false; });
  });
  define(library, "_begin_pass(str[] tags) -> " + job, [](NameList tags) {
    return job_of(overlap::request_lease(tags),
                  [](auto& lease) { return !checked([&] { return lease->wait(kWaitSeconds); }); });
  });
}

}  // namespace tms::ops
