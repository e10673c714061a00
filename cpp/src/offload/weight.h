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
};

/// The context of an offloaded storage's `DataPtr`.
struct Weight {
  std::shared_ptr<WeightSet> set;
  std::size_t index;
  std::size_t home;
  bool was_resizable = false;
  bool is_open = false;

  /// Null if the storage is not offloaded.
  static Weight* of(c10::StorageImpl& storage) {
    return storage._mutable_data_ptr_no_checks().cast_context<Weight>(&destroy);
  }

  static void destroy(void* weight);
};

/// Frees the memory of `storage`, and makes it the sealed storage of `weight`.
void attach(c10::StorageImpl& storage, Weight weight);

/// Makes an offloaded storage an ordinary one, with `memory`.
void detach(c10::StorageImpl& storage, c10::DataPtr memory);

void open(c10::StorageImpl& storage, std::size_t address);
void seal(c10::StorageImpl& storage);

/// Sets whether the ops that get `tensor` look for offloaded storages. New views inherit this.
void set_watched(c10::TensorImpl& tensor, bool is_watched);

/// The dispatch key that `set_watched` sets. Torch leaves it unused.
constexpr auto kOffloadKey = c10::DispatchKey::TESTING_ONLY_GenericWrapper;

}  // namespace tms
