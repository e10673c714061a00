/// Looking at an offload, resizing it and ending it.

#include "access/hold.h"
#include "access/seal.h"
#include "adopt/adopt.h"
#include "base/internals.h"
#include "cuda/support.h"
#include "inspection/inspection.h"
#include "offload/weight.h"

namespace tms {
namespace {

std::shared_ptr<WeightSet> set_of(const OffloadState* state) {
  std::shared_ptr<WeightSet> set = state != nullptr ? state->set.lock() : nullptr;
  TORCH_CHECK(set, "tms: the offload has been removed, or its weights have been deleted");
  return set;
}

/// An ordinary copy of an offloaded storage's contents.
c10::DataPtr read_whole(c10::StorageImpl& storage, const WeightSet& set) {
  const at::Tensor copy = empty_in_tag(set.tag, set.device, storage.nbytes());
  const core::Copy read{home_of(storage), address(copy.mutable_data_ptr()), storage.nbytes()};
  const std::size_t stream = set.device.is_cuda() ? cuda::uncaptured_stream(set.device.index()) : 0;
  checked([&] { core::read({&read, 1}, index_of(set.device), stream); });
  return copy.storage().set_data_ptr({nullptr, set.device});
}

/// Reads every weight that still exists before it changes any.
void make_whole(const OffloadState& state, const WeightSet& set) {
  std::vector<std::pair<c10::intrusive_ptr<c10::StorageImpl>, c10::DataPtr>> copies;
  for (const auto& known : state.storages) {
    if (const auto storage = known.lock()) {
      copies.emplace_back(storage, read_whole(*storage, set));
    }
  }
  checked([&] { core::finish_reads(index_of(set.device)); });
  for (auto& [storage, memory] : copies) {
    detach(*storage, std::move(memory));
  }
  for (const auto& known : state.tensors) {
    if (const auto tensor = known.lock()) {
      access::set_marked(*tensor, false);
    }
  }
}

}  // namespace

const std::string& Offload::tag() const {
  TORCH_CHECK(state_, "tms: this handle has no offload");
  return state_->tag;
}

rust::Vec<core::Figure> Internals::figures(const Offload& offload) {
  return checked([set = set_of(offload.state_.get())] { return set->core->stats(); });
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
                               {"bytes_copied", &OffloadStats::bytes_copied}});
}

void Offload::resize(std::int64_t budget_bytes) const {
  TORCH_CHECK_VALUE(budget_bytes >= 0, "tms: a budget cannot be negative");
  const std::shared_ptr<WeightSet> set = set_of(state_.get());
  const auto no_ops = set->lock();
  cuda::before_switch();
  checked([&] { set->core->resize(budget_bytes); });
}

void Offload::remove() const {
  const std::shared_ptr<WeightSet> set = state_ ? state_->set.lock() : nullptr;
  if (!set) {
    return;
  }
  const auto no_ops = set->lock();
  const std::int64_t budget = stats().budget_bytes;
  const auto hold = access::hold({}, {set->tag});
  cuda::before_switch();
  checked([&] { set->core->unload(); });
  try {
    make_whole(*state_, *set);
  } catch (const c10::Error&) {
    empty_cache();
    resize(budget);
    throw;
  }
}

}  // namespace tms
