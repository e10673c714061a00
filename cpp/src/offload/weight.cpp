#include "offload/weight.h"

#include <ATen/SavedTensorHooks.h>

#include "python.h"

namespace tms {
namespace {

/// Torch can seal a storage but not open it again, and cannot change a data pointer while keeping
/// its context. C++ lets an explicit instantiation name a private member, and `member` returns that
/// member.
template <typename Name, typename Name::Type Member>
struct Expose {
  friend typename Name::Type member(Name /*name*/) { return Member; }
};

template <typename Owner, typename Field>
struct Private {
  using Type = Field Owner::*;
};

struct Throws : Private<c10::StorageImpl, bool> {};
struct Refresh : Private<c10::StorageImpl, void()> {};
struct Pointer : Private<c10::DataPtr, c10::detail::UniqueVoidPtr> {};
struct Data : Private<c10::detail::UniqueVoidPtr, void*> {};
struct Keys : Private<c10::TensorImpl, c10::DispatchKeySet> {};

Throws::Type member(Throws /*name*/);
Refresh::Type member(Refresh /*name*/);
Pointer::Type member(Pointer /*name*/);
Data::Type member(Data /*name*/);
Keys::Type member(Keys /*name*/);

template struct Expose<Throws, &c10::StorageImpl::throw_on_immutable_data_ptr_>;
template struct Expose<Refresh, &c10::StorageImpl::refresh_has_data_ptr_check>;
template struct Expose<Pointer, &c10::DataPtr::ptr_>;
template struct Expose<Data, &c10::detail::UniqueVoidPtr::data_>;
template struct Expose<Keys, &c10::TensorImpl::key_set_>;

void set_sealed(c10::StorageImpl& storage, bool is_sealed) {
  storage.*member(Throws{}) = is_sealed;
  // Torch keeps other flags that are derived from this one.
  (storage.*member(Refresh{}))();
}

void point(c10::StorageImpl& storage, std::size_t address, std::optional<std::size_t> stream) {
  storage._mutable_data_ptr_no_checks().*member(Pointer{}).*member(Data{}) = pointer(address);
  set_sealed(storage, !stream);
  Weight::of(storage)->stream = stream;
}

/// Autograd calls these hooks from within an op, before it hands the op on to its kernel.
bool may_be_in_saved_tensor_hook() {
  return at::SavedTensorDefaultHooks::get_hooks() &&
         !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutogradFunctionality);
}

}  // namespace

std::unique_lock<std::recursive_mutex> WeightSet::lock() {
  std::unique_lock lock(mutex, std::try_to_lock);
  if (!lock) {
    python::without_gil([&] { lock.lock(); });
  }
  return lock;
}

void Weight::destroy(void* weight) { delete static_cast<Weight*>(weight); }

void attach(c10::StorageImpl& storage, Weight weight) {
  const std::string message =
      c10::str("tms: this weight is offloaded in tag \"", weight.set->tag,
               "\", so only torch's ops can read it. Read a clone of it, or register the code that "
               "reads it as a custom op. It cannot be shared with another process");
  void* home = pointer(weight.home);
  storage.set_data_ptr_noswap(
      {home, new Weight(std::move(weight)), &Weight::destroy, storage.device()});
  storage.set_resizable(false);
  // In spite of its name, this call releases nothing.
  storage.release_data_and_set_meta_custom_data_ptr_error_msg_(message);
}

void detach(c10::StorageImpl& storage, c10::DataPtr memory) {
  set_sealed(storage, false);
  storage.set_resizable(true);
  storage.set_data_ptr_noswap(std::move(memory));
}

void open(c10::StorageImpl& storage, std::size_t address, std::size_t stream) {
  point(storage, address, stream);
}

void seal(c10::StorageImpl& storage) { point(storage, Weight::of(storage)->home, std::nullopt); }

std::size_t visible_address(c10::StorageImpl& storage) {
  const Weight* weight = Weight::of(storage);
  if (weight == nullptr) {
    return 0;
  }
  // If another thread has the lock, this thread has opened nothing.
  const std::unique_lock lock(weight->set->mutex, std::try_to_lock);
  const bool is_lent = lock && !may_be_in_saved_tensor_hook();
  return is_lent ? address(storage._mutable_data_ptr_no_checks().get()) : weight->home;
}

void set_watched(c10::TensorImpl& tensor, bool is_watched) {
  c10::DispatchKeySet& keys = tensor.*member(Keys{});
  keys = is_watched ? keys.add(kOffloadKey) : keys.remove(kOffloadKey);
}

}  // namespace tms
