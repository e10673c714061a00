#include "offload/changes.h"

#include "access/hold.h"
#include "adopt/adopt.h"
#include "cuda/support.h"
#include "offload/members.h"

namespace tms {
namespace {

std::shared_ptr<WeightSet> set_behind(const at::Tensor& tensor) {
  c10::StorageImpl* storage = storage_of(tensor);
  return storage != nullptr && is_offloaded(*storage) ? set_of(*storage) : nullptr;
}

/// Removes the members that are as they should be, and those that cannot move.
Excluded exclude(std::vector<Member>& members, const std::shared_ptr<WeightSet>& set) {
  const std::set<SharedStorage> companions = set->companions.alive();
  Excluded excluded;
  const auto stays = [&](const Member& member) {
    if (is_offloaded(member.impl())) {
      return member.is_weight || set_of(member.impl()) != set;
    }
    if (member.storage.nbytes() == 0 || companions.count(member.shared()) == 1) {
      return true;
    }
    const char* obstacle = why_not_adoptable(member.impl());
    if (obstacle != nullptr) {
      excluded.emplace_back(member.tensors.front(), obstacle);
    }
    return obstacle != nullptr;
  };
  members.erase(std::remove_if(members.begin(), members.end(), stays), members.end());
  return excluded;
}

void add_weights(const std::vector<Member>& members, const std::shared_ptr<WeightSet>& set) {
  const std::vector<core::Source> sources = sources_of(members);
  if (sources.empty()) {
    return;
  }
  const rust::Vec<std::size_t> indices =
      checked([&] { return set->core->add({sources.data(), sources.size()}); });
  auto index = indices.begin();
  for (const Member& member : members) {
    if (member.is_weight) {
      make_weight(member, set, *index++);
    }
  }
  set->device.is_cuda() ? cuda::empty_torch_cache() : trim_malloc();
}

void add_companions(const std::vector<Member>& members, WeightSet& set) {
  std::set<SharedStorage> storages;
  std::vector<at::Tensor> tensors;
  for (const Member& member : members) {
    if (!member.is_weight) {
      storages.insert(member.shared());
      tensors.push_back(member.tensors.front());
    }
  }
  make_ordinary(storages, set);
  adopt(tensors, set.tag, std::nullopt, std::nullopt);
  for (const SharedStorage& storage : storages) {
    set.companions.add(storage);
  }
}

}  // namespace

Excluded add_members(const std::shared_ptr<WeightSet>& set, c10::ArrayRef<at::Tensor> weights,
                     c10::ArrayRef<at::Tensor> writable) {
  const auto no_ops = set->lock();
  std::vector<Member> members = members_of(weights, writable);
  Excluded excluded = exclude(members, set);
  if (members.empty()) {
    return excluded;
  }
  exclude_small_weights(members, kLeastWeight);
  std::vector<at::Tensor> all;
  std::vector<std::size_t> lens;
  std::vector<std::size_t> companions;
  for (const Member& member : members) {
    all.push_back(member.tensors.front());
    (member.is_weight ? lens : companions).push_back(member.storage.nbytes());
    // A weight that leaves changes the working set too, which a CUDA graph may depend on.
    if (is_offloaded(member.impl())) {
      lens.push_back(std::max(member.storage.nbytes(), kLeastWeight));
    }
  }
  const auto hold = access::hold(all, {set->tag});
  make_room(*set, lens, std::move(companions));
  add_weights(members, set);
  add_companions(members, *set);
  return excluded;
}

void make_room(WeightSet& set, const std::vector<std::size_t>& weights,
               std::vector<std::size_t> companions) {
  const auto no_ops = set.lock();
  std::size_t largest = 0;
  for (const std::size_t len : weights) {
    if (len < kLeastWeight) {
      companions.push_back(len);
    } else {
      largest = std::max(largest, len);
    }
  }
  for (const SharedStorage& storage : set.companions.alive()) {
    companions.push_back(storage->nbytes());
  }
  cuda::before_switch();
  checked([&] { set.core->make_room(largest, {companions.data(), companions.size()}); });
}

PlannedWrites::PlannedWrites(c10::ArrayRef<at::Tensor> tensors) {
  for (const at::Tensor& tensor : tensors) {
    if (std::shared_ptr<WeightSet> set = set_behind(tensor)) {
      sets_.try_emplace(std::move(set));
    }
  }
  for (auto& [set, locked] : sets_) {
    locked.lock = set->lock();
  }
}

void PlannedWrites::require(const at::Tensor& tensor) const {
  if (const auto found = sets_.find(set_behind(tensor));
      found != sets_.end() && !found->second.is_writable) {
    checked([&] { found->first->core->prepare_write({}); });
    found->second.is_writable = true;
  }
}

}  // namespace tms
