#include "offload/weight.h"

#include <ATen/SavedTensorHooks.h>

#include <algorithm>

#include "access/seal.h"
#include "access/storages.h"
#include "adopt/tag_allocator.h"
#include "base/python.h"
#include "base/storage.h"

namespace tms {
namespace {

/// Autograd calls these hooks from within an op, before it hands the op on to its kernel.
bool may_be_in_saved_tensor_hook() {
  return at::SavedTensorDefaultHooks::get_hooks() &&
         !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutogradFunctionality);
}

}  // namespace

void WeakStorages::add(const SharedStorage& storage) {
  if (all_.size() == all_.capacity()) {
    const auto is_dead = [](const auto& weak) { return weak.expired(); };
    all_.erase(std::remove_if(all_.begin(), all_.end(), is_dead), all_.end());
    all_.reserve(2 * all_.size());
  }
  all_.emplace_back(storage);
}

std::set<SharedStorage> WeakStorages::alive() const {
  std::set<SharedStorage> storages;
  for (const auto& weak : all_) {
    if (SharedStorage storage = weak.lock()) {
      storages.insert(std::move(storage));
    }
  }
  return storages;
}

WeightSet::WeightSet(rust::Box<core::Offload> core, std::string tag, c10::Device device)
    : core(std::move(core)), tag(std::move(tag)), device(device) {
  const std::scoped_lock lock(access::mutex());
  hooks_.emplace();
}

WeightSet::~WeightSet() {
  const std::scoped_lock lock(access::mutex());
  hooks_.reset();
}

std::unique_lock<std::recursive_mutex> WeightSet::lock() {
  std::unique_lock lock(mutex, std::try_to_lock);
  if (!lock) {
    python::without_gil([&] { lock.lock(); });
  }
  return lock;
}

std::string WeightSet::sealed_message() const {
  return c10::str(
      "tms: this weight is offloaded in tag \"", tag,
      "\", so only torch's ops can read it. Read a clone of it, or register the code that "
      "reads it as a custom op. It cannot be shared with another process");
}

void Weight::destroy(void* weight) {
  const std::unique_ptr<Weight> own(static_cast<Weight*>(weight));
  if (!own->cast) {
    own->set->core->forget(own->index);
  }
}

std::shared_ptr<WeightSet> set_of(c10::StorageImpl& storage) {
  const std::scoped_lock lock(access::mutex());
  const Weight* weight = Weight::of(storage);
  return weight != nullptr ? weight->set : nullptr;
}

std::size_t home_of(c10::StorageImpl& storage) {
  const std::scoped_lock lock(access::mutex());
  const Weight* weight = Weight::of(storage);
  return weight != nullptr ? weight->home : 0;
}

bool is_cast(c10::StorageImpl& storage) {
  const std::scoped_lock lock(access::mutex());
  const Weight* weight = Weight::of(storage);
  return weight != nullptr && weight->cast;
}

void attach(c10::StorageImpl& storage, Weight weight) {
  const std::string message = weight.set->sealed_message();
  void* home = pointer(weight.home);
  storage.set_data_ptr_noswap(
      {home, new Weight(std::move(weight)), &Weight::destroy, storage.device()});
  storage.set_allocator(&allocator_for(storage.device_type()));
  storage.set_resizable(false);
  access::seal(storage, message);
}

void detach(c10::StorageImpl& storage, c10::DataPtr memory) {
  std::unique_lock lock(access::mutex());
  // An op that finds no weight takes no lock, so the storage must be open by then.
  access::set_sealed(storage, false);
  storage.set_resizable(true);
  const c10::DataPtr weight = storage.set_data_ptr(std::move(memory));
  lock.unlock();
  access::note_storage(storage);
}

void point(c10::StorageImpl& storage, std::size_t address, std::optional<std::size_t> stream) {
  access::set_sealed(storage, true);
  access::point(storage, pointer(address));
  access::set_sealed(storage, !stream);
  Weight::of(storage)->stream = stream;
}

std::size_t visible_address(c10::StorageImpl& storage) {
  const std::shared_ptr<WeightSet> set = set_of(storage);
  if (!set) {
    return 0;
  }
  // If another thread has the lock, this thread has opened nothing.
  const std::unique_lock lock(set->mutex, std::try_to_lock);
  return lock && !may_be_in_saved_tensor_hook() ? raw_address(storage) : start_of(storage);
}

}  // namespace tms
