#include "adopt/tag_allocator.h"

#include <ATen/detail/CUDAHooksInterface.h>

#include <algorithm>
#include <map>
#include <mutex>
#include <tuple>

#include "regions/scopes.h"

namespace tms {
namespace {

using Destination = std::tuple<std::string, core::Backup, core::Retain, c10::DeviceType>;

/// Guards everything in this file.
std::mutex mutex;

class TagAllocator final : public c10::Allocator {
 public:
  explicit TagAllocator(c10::DeviceType type) : inner_(allocator_for(type)) {}

  c10::DataPtr allocate(std::size_t len) override {
    std::unique_lock lock(mutex);
    const auto [tag, backup, retain, type] = destination;
    lock.unlock();
    const PolicyRegion region(tag, {backup, retain}, type);
    return inner_.allocate(len);
  }

  [[nodiscard]] bool is_simple_data_ptr(const c10::DataPtr& data) const override {
    return inner_.is_simple_data_ptr(data);
  }

  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return inner_.raw_deleter(); }

  void copy_data(void* to, const void* from, std::size_t len) const override {
    inner_.copy_data(to, from, len);
  }

  Destination destination;
  std::size_t users = 0;

 private:
  c10::Allocator& inner_;
};

/// A storage holds a bare pointer to its allocator, and torch may copy that pointer to another. So
/// an allocator is never destroyed, but serves another tag once its storages are gone.
class Registry {
 public:
  void add(c10::StorageImpl& storage, const Destination& destination) {
    if (users_.size() >= next_sweep_) {
      sweep();
    }
    TagAllocator*& allocator = allocators_[destination];
    if (allocator == nullptr) {
      std::vector<TagAllocator*>& spare = spare_[storage.device_type()];
      if (spare.empty()) {
        spare.push_back(new TagAllocator(storage.device_type()));
      }
      allocator = spare.back();
      spare.pop_back();
      allocator->destination = destination;
    }
    if (storage.allocator() != allocator) {
      storage.set_allocator(allocator);
      ++allocator->users;
      const auto shared = c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(&storage);
      users_.emplace_back(c10::weak_intrusive_ptr<c10::StorageImpl>(shared), allocator);
    }
  }

 private:
  using User = std::pair<c10::weak_intrusive_ptr<c10::StorageImpl>, TagAllocator*>;

  void sweep() {
    const auto gone = std::partition(users_.begin(), users_.end(),
                                     [](const User& user) { return !user.first.expired(); });
    std::for_each(gone, users_.end(), [&](const User& user) {
      if (--user.second->users == 0) {
        spare_[std::get<c10::DeviceType>(user.second->destination)].push_back(user.second);
        allocators_.erase(user.second->destination);
      }
    });
    users_.erase(gone, users_.end());
    next_sweep_ = 2 * users_.size() + 64;
  }

  std::map<Destination, TagAllocator*> allocators_;
  std::map<c10::DeviceType, std::vector<TagAllocator*>> spare_;
  std::vector<User> users_;
  std::size_t next_sweep_ = 0;
};

}  // namespace

c10::Allocator& allocator_for(c10::DeviceType type) {
  return type == c10::kCUDA ? *at::detail::getCUDAHooks().getCUDADeviceAllocator()
                            : *c10::GetAllocator(c10::kCPU);
}

bool is_resized_in_tag(const c10::StorageImpl& storage) {
  return dynamic_cast<const TagAllocator*>(storage.allocator()) != nullptr;
}

void resize_in_tag(c10::StorageImpl& storage, std::string_view tag, core::Policy policy) {
  static auto* const registry = new Registry;
  const std::scoped_lock lock(mutex);
  registry->add(storage, {std::string(tag), policy.backup, policy.retain, storage.device_type()});
}

}  // namespace tms
