#include "regions/callbacks.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <atomic>
#include <list>
#include <mutex>

#include "access/storages.h"
#include "cuda/support.h"
#include "regions/cpu_allocator.h"

namespace tms {
namespace {

template <typename Callback>
class Subscribers {
 public:
  Subscription add(Callback callback) {
    TORCH_CHECK_VALUE(callback != nullptr, "tms: the callback is empty");
    const std::scoped_lock lock(mutex_);
    const auto entry = all_.insert(all_.end(), std::make_shared<Callback>(std::move(callback)));
    is_empty_ = false;
    return {nullptr, [this, entry](void* /*null*/) {
              // The callback may own a tensor, so it is destroyed after the lock is released.
              std::list<std::shared_ptr<Callback>> removed;
              const std::scoped_lock lock(mutex_);
              removed.splice(removed.end(), all_, entry);
              is_empty_ = all_.empty();
            }};
  }

  [[nodiscard]] bool is_empty() const { return is_empty_.load(std::memory_order_relaxed); }

  /// Calls `visit` on each until it returns true. What a callback causes is not reported to it.
  template <typename Visit>
  bool any(const Visit& visit) noexcept {
    thread_local bool is_inside = false;
    if (is_empty() || std::exchange(is_inside, true)) {
      return false;
    }
    const auto leave = c10::make_scope_exit([] { is_inside = false; });
    const std::list<std::shared_ptr<Callback>> callbacks = copy();
    return std::any_of(callbacks.begin(), callbacks.end(), [&](const auto& callback) {
      try {
        return visit(*callback);
      } catch (const std::exception& error) {
        warn(std::string("a callback threw: ") + error.what());
      } catch (...) {
        warn("a callback threw");
      }
      return false;
    });
  }

  /// Never destroyed: tensors are freed after static objects are.
  static Subscribers& get() {
    static auto* const subscribers = new Subscribers;
    return *subscribers;
  }

 private:
  static void warn(const std::string& message) { core::warn(bytes(message)); }

  std::list<std::shared_ptr<Callback>> copy() {
    const std::scoped_lock lock(mutex_);
    return all_;
  }

  std::mutex mutex_;
  std::list<std::shared_ptr<Callback>> all_;
  std::atomic<bool> is_empty_{true};
};

using Rescuers = Subscribers<std::function<bool(const Shortage&)>>;
using Observers = Subscribers<std::function<void(const MemoryEvent&)>>;

void announce(const MemoryEvent& event) {
  Observers::get().any([&](const auto& observer) { return observer(event), false; });
}

}  // namespace

Subscription on_out_of_memory(std::function<bool(const Shortage&)> callback) {
  return Rescuers::get().add(std::move(callback));
}

Subscription observe(std::function<void(const MemoryEvent&)> observer) {
  return Observers::get().add(std::move(observer));
}

Subscription subscribe(RawRescuer callback) {
  if (callback == nullptr) {
    return {};
  }
  return on_out_of_memory([callback](const Shortage& shortage) {
    return callback(shortage.tag.data(), shortage.tag.size(), index_of(shortage.device),
                    shortage.bytes) != 0;
  });
}

bool rescue(const Shortage& shortage) noexcept {
  // The core has asked the offloads already, but their threads may have been waiting for the GIL.
  bool has_room = false;
  python::without_gil(
      [&] { has_room = core::ask_for_room(index_of(shortage.device), shortage.bytes); });
  return has_room || Rescuers::get().any([&](const auto& rescuer) { return rescuer(shortage); });
}

core::Block take_block(std::int16_t device, const void* stream, std::size_t len,
                       const core::Route* route) {
  const core::Block block = checked([&] {
    return route != nullptr ? core::allocate_on(*route, device, address(stream), len)
                            : core::allocate(device, address(stream), len);
  });
  if (block.start != 0) {
    using access::Requester;
    access::expect_storage(block.start, len,
                           route != nullptr ? Requester::OtherLibrary : Requester::Torch);
  }
  if (block.start != 0 && !Observers::get().is_empty()) {
    announce({MemoryEvent::Kind::Allocate, std::string(core::tag_of(block.start)),
              device_at(device), pointer(block.start), block.len});
  }
  return block;
}

c10::DataPtr own_block(c10::Device device, std::size_t start, std::size_t len) {
  if (start == 0) {
    return {nullptr, device};
  }
  if (!Observers::get().is_empty()) {
    announce({MemoryEvent::Kind::Allocate, std::string(core::tag_of(start)), device, pointer(start),
              core::rounded(index_of(device), len)});
  }
  return {pointer(start), pointer(start), device.is_cpu() ? cpu_deleter() : cuda::deleter(),
          device};
}

core::Freed give_block(void* data) noexcept {
  access::forget_storages(address(data));
  if (Observers::get().is_empty()) {
    return core::free(address(data));
  }
  const std::string tag(core::tag_of(address(data)));
  const core::Freed freed = core::free(address(data));
  if (freed.len > 0) {
    announce({MemoryEvent::Kind::Free, tag, device_at(freed.device), data, freed.len});
  }
  return freed;
}

}  // namespace tms
