/// The storage of an offloaded weight.
///
/// Between ops the storage is *sealed*: it points at the weight's home, and torch throws if anyone
/// asks for that pointer. For the length of one op it points at the weight's bytes in the working
/// set. So code that bypasses the dispatcher gets an error, and never another weight's numbers.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <mutex>

#include "bridge.h"

namespace tms {

/// What the weights of one offload share. It ends with the last of them.
struct WeightSet {
  rust::Box<core::Offload> core;
  std::string tag;
  c10::Device device;
  /// Held for the length of an op.
  std::recursive_mutex mutex = {};

  /// Takes `mutex`. Its holder may need the GIL, so this lets go of the GIL while it waits.
  std::unique_lock<std::recursive_mutex> lock();
};

/// The context of an offloaded storage's `DataPtr`.
struct Weight {
  std::shared_ptr<WeightSet> set;
  std::size_t index;
  std::size_t home;
  /// While the storage is open: the stream that its op runs on.
  std::optional<std::size_t> stream = std::nullopt;

  /// Null if the storage is not offloaded.
  static Weight* of(c10::StorageImpl& storage) {
    return storage._mutable_data_ptr_no_checks().cast_context<Weight>(&destroy);
  }

  static void destroy(void* weight);
};

/// Makes a new `storage` the sealed storage of `weight`.
void attach(c10::StorageImpl& storage, Weight weight);

/// Makes an offloaded storage an ordinary one, with `memory`.
void detach(c10::StorageImpl& storage, c10::DataPtr memory);

void open(c10::StorageImpl& storage, std::size_t address, std::size_t stream);
void seal(c10::StorageImpl& storage);

/// The address that Python's `data_ptr` gives for `storage`, or 0 if it is not offloaded. Only a
/// kernel of the op that has opened the storage gets another address than the home.
std::size_t visible_address(c10::StorageImpl& storage);

/// Sets whether the ops that get `tensor` look for offloaded storages. New views inherit this.
void set_watched(c10::TensorImpl& tensor, bool is_watched);

/// The dispatch key that `set_watched` sets. Torch leaves it unused.
constexpr auto kOffloadKey = c10::DispatchKey::TESTING_ONLY_GenericWrapper;

}  // namespace tms
