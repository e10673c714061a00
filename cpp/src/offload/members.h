/// The storages that join an offload, as weights or with ordinary memory.
#pragma once

#include "offload/weight.h"

namespace tms {

/// A smaller tensor, such as a bias or a norm's scale, costs more to load than to keep.
constexpr std::size_t kLeastWeight = std::size_t{128} << 10;

/// One storage, and the given tensors that are views of it.
struct Member {
  c10::Storage storage;
  std::vector<at::Tensor> tensors;
  bool is_weight;
  /// The new memory of a member that is not a weight.
  c10::DataPtr memory = {};

  [[nodiscard]] c10::StorageImpl& impl() const { return *storage.unsafeGetStorageImpl(); }
  [[nodiscard]] SharedStorage shared() const { return SharedStorage::reclaim_copy(&impl()); }
};

/// A storage is a weight if none of its tensors is among `writable`.
std::vector<Member> members_of(c10::ArrayRef<at::Tensor> weights,
                               c10::ArrayRef<at::Tensor> writable);

void exclude_small_weights(std::vector<Member>& members, std::size_t least);

/// Waits for the work on the members' devices, and says where the weights among them are.
std::vector<core::Source> sources_of(const std::vector<Member>& members);

/// Makes the member's storage the weight that the set's image has under `index`.
void make_weight(const Member& member, const std::shared_ptr<WeightSet>& set, std::size_t index);

/// Gives ordinary memory in the tag to all those of `storages` that are weights of `set`, or to
/// none.
void make_ordinary(const std::set<SharedStorage>& storages, WeightSet& set);

}  // namespace tms
