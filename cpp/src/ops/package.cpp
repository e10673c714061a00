/// The ops that only the Python package uses.

#include "base/python.h"

#include <algorithm>

#include "cuda/support.h"
#include "ops/define.h"
#include "regions/callbacks.h"
#include "regions/scopes.h"

namespace tms::ops {

TORCH_LIBRARY_FRAGMENT(tms, library) {
  define(library, "_launch() -> bool", [] {
    const bool captures_all = checked(core::launch).captures_all;
    core::check_variables();
    return captures_all;
  });
  define(library, "_capture_cpu_as_launched() -> ()",
         [] { capture_all("default", checked(core::launch).policy, c10::kCPU); });
  define(library, "_set_rescuer(int callback) -> ()", [](std::int64_t callback) {
    static auto* const current = new Subscription;
    *current = subscribe(reinterpret_cast<RawRescuer>(pointer(callback)));
  });
  define(library, "_empty_torch_cache() -> ()", [] { cuda::empty_torch_cache(); });

  define(library, "_open_region(str tag, str? backup, bool? retain, Device? device) -> int",
         [](Name tag, MaybeName backup, std::optional<bool> retain, MaybeDevice device) {
           const core::Policy policy = policy_for(tag, parse_backup(backup), retain_of(retain));
           return count(enter_region(tag, policy, device));
         });
  define(library, "_open_outside() -> int", [] { return count(enter_outside()); });
  define(library, "_close_region(int id) -> ()", [](std::int64_t id) { python::close_region(id); });
  define(library, "_bind_region(int id, bool is_generator, int owner) -> ()",
         [](std::int64_t id, bool is_generator, std::int64_t owner) {
           using python::Owner;
           python::bind_region(id, is_generator ? Owner::Generator : Owner::Context,
                               pointer(owner));
         });

  define(library, "_tags_to_wake(str[] tags) -> str[]", [](std::vector<std::string> tags) {
    const auto is_ready = [](Name tag) { return !core::needs_waking(text(tag)); };
    tags.erase(std::remove_if(tags.begin(), tags.end(), is_ready), tags.end());
    return tags;
  });

  define(library, "_park_at_exit() -> ()", [] { python::park_at_exit(); });

  define(library, "_take_completions() -> int[]", [] {
    const rust::Vec<std::int64_t> tokens = core::take_completions();
    return std::vector<std::int64_t>(tokens.begin(), tokens.end());
  });
  define(library, "_take_log() -> ((int, float, str, bool)[])", [] {
    std::vector<std::tuple<std::int64_t, double, std::string, bool>> entries;
    for (const core::LogEntry& entry : core::take_log()) {
      entries.emplace_back(entry.level, entry.time, std::string(entry.message), entry.is_misuse);
    }
    return entries;
  });
}

}  // namespace tms::ops
