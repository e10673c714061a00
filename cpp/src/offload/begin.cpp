/// Beginning an offload: moving tensors into it, all or none.

#include <algorithm>
#include <set>

#include "access/hold.h"
#include "access/storages.h"
#include "adopt/adopt.h"
#include "adopt/tag_allocator.h"
#include "base/internals.h"
#include "copy/copy.h"
#include "cuda/support.h"
#include "offload/members.h"
#include "regions/scopes.h"

namespace tms {
namespace {

std::size_t largest_weight(const std::vector<Member>& members) {
  std::size_t largest = 0;
  for (const Member& member : members) {
    largest = std::max(largest, member.is_weight ? member.storage.nbytes() : 0);
  }
  return largest;
}

c10::Device choose_device(std::optional<c10::Device> device, const std::vector<Member>& members) {
  const auto on_gpu = std::find_if(members.begin(), members.end(), [](const Member& member) {
    return member.storage.device().is_cuda();
  });
  return one_device(device || on_gpu == members.end() ? device : on_gpu->storage.device());
}

std::string choose_tag(const std::vector<Member>& members) {
  std::set<std::optional<std::string>> own;
  for (const Member& member : members) {
    if (member.is_weight) {
      own.insert(tag_of(member.tensors.front()));
    }
  }
  if (const std::optional<std::string>& first = *own.begin(); own.size() == 1 && first) {
    return *first;
  }
  const std::vector<std::string> known = tags();
  std::string tag = "offload";
  for (int number = 2; std::binary_search(known.begin(), known.end(), tag); ++number) {
    tag = c10::str("offload-", number);
  }
  return tag;
}

void require_movable(const Member& member, c10::Device device) {
  c10::StorageImpl& storage = member.impl();
  const char* reason = nullptr;
  if (is_offloaded(storage)) {
    reason = "it is offloaded already; resize that offload, or remove it first";
  } else if (core::contents(start_of(storage), storage.nbytes()) == core::Contents::Discarded) {
    reason = "its tag has no backup, so a pause has discarded it";
  } else if (!member.is_weight && storage.device() == device) {
    reason = why_tied_to_address(storage);
  }
  TORCH_CHECK_VALUE(reason == nullptr, "tms: cannot offload a tensor of ", storage.nbytes(),
                    " bytes: ", reason);
}

rust::Box<core::Offload> write_image(const std::vector<Member>& members, const std::string& tag,
                                     core::OffloadTerms terms) {
  const std::vector<core::Source> sources = sources_of(members);
  for (const Member& member : members) {
    if (!member.is_weight) {
      terms.companions.push_back(member.storage.nbytes());
    }
  }
  return checked(
      [&] { return core::open_offload(text(tag), {sources.data(), sources.size()}, terms); });
}

c10::DataPtr copy_into(const WeightSet& set, const c10::Storage& storage) {
  if (storage.nbytes() == 0) {
    return {nullptr, set.device};
  }
  const at::Tensor source = bytes_of(storage);
  const at::Tensor target = empty_in_tag(set.tag, set.device, storage.nbytes());
  target.copy_(is_in_backup(source) ? read_backup(source) : source);
  return target.storage().set_data_ptr({nullptr, set.device});
}

/// Gives the member's tensors a new storage, with no memory yet.
///
/// A storage cannot change its device. A weight needs a new storage in any case, because an array
/// may point at the memory of its old one.
void move_to(Member& member, c10::Device device) {
  member.storage = c10::Storage(c10::Storage::use_byte_size_t(), member.storage.nbytes(),
                                {nullptr, device}, &allocator_for(device.type()), true);
  for (const at::Tensor& tensor : member.tensors) {
    set_storage(tensor, member.storage);
  }
}

/// Nothing in here can fail.
void commit(std::vector<Member>& members, const std::shared_ptr<WeightSet>& set) {
  std::size_t index = 0;
  for (Member& member : members) {
    if (member.is_weight || member.storage.device() != set->device) {
      move_to(member, set->device);
    }
    if (member.is_weight) {
      make_weight(member, set, index++);
    } else {
      member.storage.set_data_ptr_noswap(std::move(member.memory));
      access::note_storage(member.impl());
      set->companions.add(member.shared());
    }
  }
}

void warn_of_survivors(const std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>>& originals) {
  std::size_t len = 0;
  for (const auto& original : originals) {
    const auto storage = original.lock();
    len += storage ? storage->nbytes() : 0;
  }
  if (len > 0) {
    core::warn_of_misuse(c10::str(
        len >> 20,
        " MiB of the offloaded weights are also still in their old memory, beyond the budget, "
        "because other tensors view it. Delete any state_dict or view that was made before the "
        "offload"));
  }
}

}  // namespace

Offload offload(c10::ArrayRef<at::Tensor> weights, std::optional<std::int64_t> budget_bytes,
                const OffloadOptions& options) {
  const std::int64_t budget = core_budget(budget_bytes);
  std::vector<Member> members = members_of(weights, options.writable);
  const std::size_t largest = largest_weight(members);
  TORCH_CHECK_VALUE(largest > 0, "tms: there are no weights to offload");
  exclude_small_weights(members, std::min(largest, kLeastWeight));
  const c10::Device device = choose_device(options.device, members);
  const std::string tag = options.tag ? *options.tag : choose_tag(members);
  std::vector<at::Tensor> all = weights.vec();
  all.insert(all.end(), options.writable.begin(), options.writable.end());
  std::optional hold = access::hold(all);
  // The weights that take room on the device now.
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> originals;
  for (const Member& member : members) {
    require_movable(member, device);
    if (member.is_weight && member.storage.device() == device) {
      originals.push_back(member.storage.getWeakStorageImpl());
    }
  }

  cuda::before_switch();
  const auto backup = static_cast<core::Backup>(options.backup.value_or(Backup::Auto));
  const core::OffloadTerms terms{budget, index_of(device), backup, {}};
  const auto set = std::make_shared<WeightSet>(write_image(members, tag, terms), tag, device);
  for (Member& member : members) {
    member.memory = member.is_weight ? c10::DataPtr() : copy_into(*set, member.storage);
  }
  const auto load = [&] { checked([&] { set->core->resize(budget); }); };
  if (originals.empty()) {
    load();
  }
  commit(members, set);
  members.clear();
  hold.reset();
  warn_of_survivors(originals);
  try {
    cuda::empty_torch_cache();
    empty_cache();
    if (is_paused(tag) && stats(tag).paused_bytes == 0) {
      resume(tag);
    }
    if (!originals.empty()) {
      load();
    }
  } catch (const c10::Error& error) {
    core::warn(bytes(
        c10::str("the weights are offloaded, and their first use will try again to load them: ",
                 error.what_without_backtrace())));
  }
  return Internals::offload({tag, set});
}

}  // namespace tms
