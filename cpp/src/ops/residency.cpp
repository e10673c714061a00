#include "base/internals.h"
#include "ops/define.h"

namespace tms::ops {
namespace {

using HeldResidency = c10::intrusive_ptr<Held<Residency>>;
using HeldLease = c10::intrusive_ptr<Held<Lease>>;

Seconds or_for_ever(std::optional<double> seconds) {
  return seconds ? Seconds(*seconds) : Seconds::max();
}

Readiness readiness(bool is_early) { return is_early ? Readiness::Arriving : Readiness::Resident; }

}  // namespace

TORCH_LIBRARY_FRAGMENT(tms, library) {
  library.class_<Held<Residency>>("Residency");
  library.class_<Held<Lease>>("Lease");
  const std::string residency = "__torch__.torch.classes.tms.Residency";
  const std::string lease = "__torch__.torch.classes.tms.Lease";
  const std::string self = "(" + residency + " residency";

  define(
      library,
      "residency(int budget_bytes, Device? device=None, float? idle_timeout=None, "
      "int? host_budget_bytes=None, bool partial=False, str? shared=None) -> " +
          residency,
      [](std::int64_t budget, MaybeDevice device, std::optional<double> idle,
         std::optional<std::int64_t> host_budget, bool partial, std::optional<std::string> shared) {
        return HeldResidency::make(Residency(
            budget, {device, or_for_ever(idle), host_budget, partial, std::move(shared)}));
      });
  define(library, "residency_use" + self + ", str tag, float? timeout=None) -> " + lease,
         [](const HeldResidency& held, Name tag, std::optional<double> timeout) {
           return HeldLease::make(held->handle.use(tag, or_for_ever(timeout)));
         });
  define(library, "residency_request" + self + ", str tag) -> " + lease,
         [](const HeldResidency& held, Name tag) {
           return HeldLease::make(held->handle.request(tag));
         });
  define(library, "residency_prefetch" + self + ", str tag) -> ()",
         [](const HeldResidency& held, Name tag) { held->handle.prefetch(tag); });
  define(library,
         "residency_use_all" + self + ", str[] tags, float? timeout=None, bool overlap=False) -> " +
             lease,
         [](const HeldResidency& held, NameList tags, std::optional<double> timeout, bool overlap) {
           return HeldLease::make(
               held->handle.use_all(tags, or_for_ever(timeout), readiness(overlap)));
         });
  define(
      library,
      "residency_request_all" + self + ", str[] tags, int task=0, bool overlap=False) -> " + lease,
      [](const HeldResidency& held, NameList tags, std::int64_t task, bool overlap) {
        return HeldLease::make(
            Internals::request(held->handle, Names(tags).slice(), task, readiness(overlap)));
      });
  define(library, "residency_prefetch_all" + self + ", str[] tags) -> ()",
         [](const HeldResidency& held, NameList tags) { held->handle.prefetch_all(tags); });
  define(library, "residency_remove" + self + ", str tag) -> ()",
         [](const HeldResidency& held, Name tag) { held->handle.remove(tag); });
  define(library, "residency_add" + self + ", str tag, bool may_discard=False) -> ()",
         [](const HeldResidency& held, Name tag, bool may_discard) {
           held->handle.add(tag, MayDiscard{may_discard});
         });
  define(library, "residency_stats" + self + ") -> Dict(str, int)",
         [](const HeldResidency& held) { return figures(Internals::figures(held->handle)); });
  define(library, "residency_close" + self + ") -> ()",
         [](const HeldResidency& held) { held->handle.close(); });
  define(library, "lease_wait(" + lease + " lease, float? timeout=None) -> bool",
         [](const HeldLease& held, std::optional<double> timeout) {
           return held->handle.wait(or_for_ever(timeout));
         });
  define(library, "lease_release(" + lease + " lease) -> ()",
         [](const HeldLease& held) { held->handle.release(); });
  // An op's exception would not reach Python as a TimeoutError, so this returns its message.
  define(library, "_lease_wait(" + lease + " lease, float timeout) -> (bool, str)",
         [](const HeldLease& held, double timeout) -> std::tuple<bool, std::string> {
           try {
             return {held->handle.wait(Seconds(timeout)), ""};
           } catch (const TimeoutError& error) {
             return {false, error.what_without_backtrace()};
           }
         });
  define(library, "_lease_obstacles(" + lease + " lease) -> str",
         [](const HeldLease& held) { return Internals::obstacles(held->handle); });
  define(library, "_describe_groups() -> str",
         [] { return std::string(checked(core::describe_groups)); });
  define(library, "_evict_groups(str name) -> str", [](Name name) {
    return std::string(checked([&] { return core::evict_groups(text(name)); }));
  });
  define(library, "_notify_leased(" + lease + " lease, int token) -> ()",
         [](const HeldLease& held, std::int64_t token) { Internals::notify(held->handle, token); });
}

}  // namespace tms::ops
