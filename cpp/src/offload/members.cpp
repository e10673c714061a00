#include "offload/members.h"

#include <map>

#include "adopt/adopt.h"
#include "base/storage.h"
#include "copy/copy.h"
#include "cuda/support.h"
#include "offload/casts.h"
#include "offload/selection.h"

namespace tms {
namespace {

/// An ordinary copy of an offloaded storage's contents.
c10::DataPtr read_whole(c10::StorageImpl& storage, const WeightSet& set) {
  const at::Tensor copy = empty_in_tag(set.tag, set.device, storage.nbytes());
  const core::Copy read{home_of(storage), address(copy.mutable_data_ptr()), storage.nbytes()};
  const std::size_t stream = set.device.is_cuda() ? cuda::uncaptured_stream(set.device.index()) : 0;
  checked([&] { core::read({&read, 1}, index_of(set.device), stream); });
  return copy.storage().set_data_ptr({nullptr, set.device});
}

}  // namespace

std::vector<Member> members_of(c10::ArrayRef<at::Tensor> weights,
                               c10::ArrayRef<at::Tensor> writable) {
  std::vector<Member> members;
  std::map<const c10::StorageImpl*, std::size_t> indices;
  for (const auto& [tensors, is_weight] : {std::pair(weights, true), std::pair(writable, false)}) {
    for (const at::Tensor& tensor : tensors) {
      TORCH_CHECK_VALUE(flaw(tensor) == nullptr, "tms: cannot offload a tensor that ",
                        flaw(tensor));
      const c10::Storage& storage = tensor.storage();
      const auto [entry, is_new] =
          indices.try_emplace(storage.unsafeGetStorageImpl(), members.size());
      Member& member =
          is_new ? members.emplace_back(Member{storage, {}, true}) : members[entry->second];
      member.tensors.push_back(tensor);
      member.is_weight &= is_weight;
    }
  }
  return members;
}

void exclude_small_weights(std::vector<Member>& members, std::size_t least) {
  for (Member& member : members) {
    member.is_weight &= member.storage.nbytes() >= least;
  }
}

std::vector<core::Source> sources_of(const std::vector<Member>& members) {
  std::vector<core::Source> sources;
  std::set<c10::DeviceIndex> gpus;
  for (const Member& member : members) {
    const c10::Device device = member.storage.device();
    if (device.is_cuda() && gpus.insert(device.index()).second) {
      cuda::synchronize(device.index());
    }
    if (member.is_weight) {
      sources.push_back({start_of(member.impl()), member.storage.nbytes(), index_of(device),
                         row_of_stack(member.tensors.front())});
    }
  }
  return sources;
}

void make_weight(const Member& member, const std::shared_ptr<WeightSet>& set, std::size_t index) {
  attach(member.impl(), {set, index, checked([&] { return set->core->home(index); })});
  set->weights.add(member.shared());
}

void make_ordinary(const std::set<SharedStorage>& storages, WeightSet& set) {
  std::vector<std::pair<SharedStorage, c10::DataPtr>> copies;
  for (const SharedStorage& storage : storages) {
    if (set_of(*storage).get() == &set) {
      copies.emplace_back(storage, read_whole(*storage, set));
    }
  }
  checked([&] { core::finish_reads(index_of(set.device)); });
  // Nothing would see a write to an ordinary tensor, so its casts get their memory back.
  std::vector<SharedStorage> casts;
  for (const SharedStorage& storage : set.casts.alive()) {
    const Weight* own = Weight::of(*storage);
    if (own != nullptr && own->cast && is_current(*own->cast) &&
        storages.count(SharedStorage::reclaim_copy(storage_of(own->cast->source))) == 1) {
      casts.push_back(storage);
    }
  }
  for (auto& [storage, memory] : copies) {
    detach(*storage, std::move(memory));
  }
  try {
    for (const SharedStorage& storage : casts) {
      detach(*storage, repeat(*Weight::of(*storage)->cast));  // NOLINT(*-optional-access)
    }
  } catch (const c10::OutOfMemoryError&) {  // NOLINT(bugprone-empty-catch): their uses will raise.
  }
}

}  // namespace tms
