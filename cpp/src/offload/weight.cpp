#include "offload/weight.h"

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
struct Pointer : Private<c10::DataPtr, c10::detail::UniqueVoidPtr> {};
struct Data : Private<c10::detail::UniqueVoidPtr, void*> {};
struct Keys : Private<c10::TensorImpl, c10::DispatchKeySet> {};

Throws::Type member(Throws /*name*/);
Pointer::Type member(Pointer /*name*/);
Data::Type member(Data /*name*/);
Keys::Type member(Keys /*name*/);

template struct Expose<Throws, &c10::StorageImpl::throw_on_immutable_data_ptr_>;
template struct Expose<Pointer, &c10::DataPtr::ptr_>;
template struct Expose<Data, &c10::detail::UniqueVoidPtr::data_>;
template struct Expose<Keys, &c10::TensorImpl::key_set_>;

void point(c10::StorageImpl& storage, std::size_t address, bool is_open) {
  storage._mutable_data_ptr_no_checks().*member(Pointer{}).*member(Data{}) = pointer(address);
  storage.*member(Throws{}) = !is_open;
  Weight::of(storage)->is_open = is_open;
}

}  // namespace

void Weight::destroy(void* weight) { delete static_cast<Weight*>(weight); }

void attach(c10::StorageImpl& storage, Weight weight) {
  const std::string message = c10::str(
      "tms: this weight is offloaded in tag \"", weight.set->tag,
      "\", so only torch's ops can read it. Read a clone of it, or register the code that reads it "
      "as a custom op. A view that was made before the offload has to be made again");
  weight.was_resizable = storage.resizable();
  void* home = pointer(weight.home);
  storage.set_data_ptr_noswap(
      {home, new Weight(std::move(weight)), &Weight::destroy, storage.device()});
  storage.set_resizable(false);
  // In spite of its name, this call releases nothing.
  storage.release_data_and_set_meta_custom_data_ptr_error_msg_(message);
}

void detach(c10::StorageImpl& storage, c10::DataPtr memory) {
  storage.*member(Throws{}) = false;
  storage.set_resizable(Weight::of(storage)->was_resizable);
  storage.set_data_ptr_noswap(std::move(memory));
}

void open(c10::StorageImpl& storage, std::size_t address) { point(storage, address, true); }

void seal(c10::StorageImpl& storage) { point(storage, Weight::of(storage)->home, false); }

void set_watched(c10::TensorImpl& tensor, bool is_watched) {
  c10::DispatchKeySet& keys = tensor.*member(Keys{});
  keys = is_watched ? keys.add(kOffloadKey) : keys.remove(kOffloadKey);
}

}  // namespace tms
