/// The storage of an offloaded weight.
///
/// Between ops the storage is sealed, and points at the weight's home. For the length of one op it
/// points at the weight's bytes in the working set. So code that bypasses the dispatcher gets an
/// error, and never another weight's numbers.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <mutex>

#include "access/methods.h"
#include "access/observer.h"
#include "base/bridge.h"

namespace tms {

/// What the weights of one offload share. It ends with the last of them.
class WeightSet : Scoped {
 public:
  WeightSet(rust::Box<core::Offload> core, std::string tag, c10::Device device);
  ~WeightSet();

  /// Takes `mutex`. Its holder may need the GIL, so this lets go of the GIL while it waits.
  std::unique_lock<std::recursive_mutex> lock();

  /// What a weight's seal says between ops.
  [[nodiscard]] std::string sealed_message() const;

  rust::Box<core::Offload> core;
  std::string tag;
  c10::Device device;
  /// Held for the length of an op.
  std::recursive_mutex mutex;

 private:
  access::InputDemand demand_;
  std::optional<access::MethodHooks> hooks_;
};

/// The context of an offloaded storage's `DataPtr`.
struct Weight {
  std::shared_ptr<WeightSet> set;
  std::size_t index;
  std::size_t home;
  /// While the storage is open: the stream that its op runs on.
  std::optional<std::size_t> stream = std::nullopt;

  /// Null if the storage is not offloaded. Another thread may remove the offload at any time, so
  /// the result may be used only under the lock of the set that `set_of` gave.
  static Weight* of(c10::StorageImpl& storage) {
    return storage._mutable_data_ptr_no_checks().cast_context<Weight>(&destroy);
  }

  static void destroy(void* weight);
};

inline bool is_offloaded(c10::StorageImpl& storage) { return Weight::of(storage) != nullptr; }

/// These give null and 0 if the storage is not offloaded.
std::shared_ptr<WeightSet> set_of(c10::StorageImpl& storage);
std::size_t home_of(c10::StorageImpl& storage);

/// Makes a new `storage` the sealed storage of `weight`.
void attach(c10::StorageImpl& storage, Weight weight);

/// Makes an offloaded storage an ordinary one, with `memory`. The caller has its set's lock.
void detach(c10::StorageImpl& storage, c10::DataPtr memory);

/// Points the storage at `address` for an op on `stream`, or with no stream seals it there.
void point(c10::StorageImpl& storage, std::size_t address, std::optional<std::size_t> stream);

/// The address that Python's `data_ptr` gives for `storage`, or 0 if it is not offloaded. Only a
/// kernel of the op that has opened the storage gets another address than the home.
std::size_t visible_address(c10::StorageImpl& storage);

}  // namespace tms
