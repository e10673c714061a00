/// Looking at an offload, resizing it and ending it.

#include "access/hold.h"
#include "base/internals.h"
#include "cuda/support.h"
#include "inspection/inspection.h"
#include "offload/changes.h"
#include "offload/members.h"

namespace tms {
namespace {

std::shared_ptr<WeightSet> set_of(const Offload& offload) {
  std::shared_ptr<WeightSet> set = Internals::set(offload);
  TORCH_CHECK(set, "tms: the offload has been removed, or its weights have been deleted");
  return set;
}

}  // namespace

const std::string& Offload::tag() const {
  TORCH_CHECK(state_, "tms: this handle has no offload");
  return state_->tag;
}

rust::Vec<core::Figure> Internals::figures(const Offload& offload) {
  return checked([set = set_of(offload)] { return set->core->stats(); });
}

OffloadStats Offload::stats() const {
  return filled<OffloadStats>(Internals::figures(*this),
                              {{"budget_bytes", &OffloadStats::budget_bytes},
                               {"device_bytes", &OffloadStats::device_bytes},
                               {"resident_bytes", &OffloadStats::resident_bytes},
                               {"packed_bytes", &OffloadStats::packed_bytes},
                               {"streamed_bytes", &OffloadStats::streamed_bytes},
                               {"ordinary_bytes", &OffloadStats::ordinary_bytes},
                               {"ring_bytes", &OffloadStats::ring_bytes},
                               {"staging_bytes", &OffloadStats::staging_bytes},
                               {"loads", &OffloadStats::loads},
                               {"misses", &OffloadStats::misses},
                               {"bytes_copied", &OffloadStats::bytes_copied},
                               {"cache_bytes", &OffloadStats::cache_bytes},
                               {"row_hits", &OffloadStats::row_hits},
                               {"row_misses", &OffloadStats::row_misses}});
}

void Offload::resize(std::optional<std::int64_t> budget_bytes) const {
  const std::int64_t budget = core_budget(budget_bytes);
  const std::shared_ptr<WeightSet> set = set_of(*this);
  const auto no_ops = set->lock();
  make_room(*set, {}, {});
  checked([&] { set->core->resize(budget); });
}

void Offload::remove() const {
  const std::shared_ptr<WeightSet> set = Internals::set(*this);
  if (!set) {
    return;
  }
  const auto no_ops = set->lock();
  const std::int64_t budget = checked([&] { return set->core->budget(); });
  const auto hold = access::hold({}, {set->tag});
  cuda::before_switch();
  checked([&] { set->core->unload(); });
  try {
    make_ordinary(set->weights.alive(), *set);
  } catch (const c10::Error&) {
    empty_cache();
    checked([&] { set->core->resize(budget); });
    throw;
  }
}

}  // namespace tms
