#include "access/seal.h"

#include <pthread.h>

namespace tms::access {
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

Throws::Type member(Throws /*name*/);
Refresh::Type member(Refresh /*name*/);
Pointer::Type member(Pointer /*name*/);
Data::Type member(Data /*name*/);

template struct Expose<Throws, &c10::StorageImpl::throw_on_immutable_data_ptr_>;
template struct Expose<Refresh, &c10::StorageImpl::refresh_has_data_ptr_check>;
template struct Expose<Pointer, &c10::DataPtr::ptr_>;
template struct Expose<Data, &c10::detail::UniqueVoidPtr::data_>;

}  // namespace

std::mutex& mutex() {
  // A forked child frees its parent's tensors, and so must not inherit this locked.
  static auto* const all = [] {
    const auto unlock = [] { mutex().unlock(); };
    pthread_atfork([] { mutex().lock(); }, unlock, unlock);
    return new std::mutex;
  }();
  return *all;
}

void seal(c10::StorageImpl& storage, const std::string& message) {
  // Another thread may read the message as soon as the storage is sealed.
  storage.get_extra_meta().custom_data_ptr_error_msg_ = message;
  set_sealed(storage, true);
}

void set_sealed(c10::StorageImpl& storage, bool is_sealed) {
  storage.*member(Throws{}) = is_sealed;
  // Torch keeps other flags that are derived from this one.
  (storage.*member(Refresh{}))();
}

bool is_sealed(c10::StorageImpl& storage) { return storage.*member(Throws{}); }

void point(c10::StorageImpl& storage, void* data) {
  storage._mutable_data_ptr_no_checks().*member(Pointer{}).*member(Data{}) = data;
}

}  // namespace tms::access
