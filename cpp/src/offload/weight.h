/// The storage of an offloaded weight.
///
/// Between ops the storage is sealed, and points at the weight's home. For the length of one op it
/// points at the weight's bytes in the working set. So code that bypasses the dispatcher gets an
/// error, and never another weight's numbers.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <mutex>
#include <set>

#include "access/methods.h"
#include "access/observer.h"
#include "base/bridge.h"

namespace tms {

using SharedStorage = c10::intrusive_ptr<c10::StorageImpl>;

/// Storages that may die at any time.
class WeakStorages {
 public:
  void add(const SharedStorage& storage);
  [[nodiscard]] std::set<SharedStorage> alive() const;

 private:
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> all_;
};

/// The core's form of a budget.
inline std::int64_t core_budget(std::optional<std::int64_t> budget) {
  TORCH_CHECK_VALUE(budget.value_or(0) >= 0, "tms: a budget cannot be negative");
  return budget.value_or(-1);
}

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
  /// Held for the length of an op, and while the lists below are used.
  std::recursive_mutex mutex;
  /// The storages that have been weights of the set.
  WeakStorages weights;
  WeakStorages casts;
  /// The storages that have been given ordinary memory within the budget.
  WeakStorages companions;

 private:
  access::InputDemand demand_;
  std::optional<access::MethodHooks> hooks_;
};

/// How to make again a copy that autocast has made of a weight.
struct Cast {
  at::Tensor source;
  c10::ScalarType dtype;
  std::vector<std::int64_t> strides;
  /// The source's count of writes when the copy was made.
  std::size_t writes;
};

/// The context of an offloaded storage's `DataPtr`.
struct Weight {
  std::shared_ptr<WeightSet> set;
  std::size_t index;
  std::size_t home;
  /// The storage of a cast has no contents in the image. Its `index` and `home` are its source's.
  std::optional<Cast> cast = std::nullopt;
  std::size_t writes = 0;
  /// While the storage is open: the stream that its op runs on, and whether that op may write.
  std::optional<std::size_t> stream = std::nullopt;
  bool is_writable = false;

  /// Null if the storage is not offloaded. Another thread may remove the offload at any time, so
  /// the result may be used only under the lock of the set that `set_of` gave.
  static Weight* of(c10::StorageImpl& storage) {
    return storage._mutable_data_ptr_no_checks().cast_context<Weight>(&destroy);
  }

  static void destroy(void* weight);
};

inline bool is_offloaded(c10::StorageImpl& storage) { return Weight::of(storage) != nullptr; }

/// These give null, 0 and false if the storage is not offloaded.
std::shared_ptr<WeightSet> set_of(c10::StorageImpl& storage);
std::size_t home_of(c10::StorageImpl& storage);
bool is_cast(c10::StorageImpl& storage);

/// Makes `storage` the sealed storage of `weight`, and frees the memory that it had.
void attach(c10::StorageImpl& storage, Weight weight);

/// Makes an offloaded storage an ordinary one, with `memory`. The caller has its set's lock.
void detach(c10::StorageImpl& storage, c10::DataPtr memory);

/// Points the storage at `address` for an op on `stream`, or with no stream seals it there.
void point(c10::StorageImpl& storage, std::size_t address, std::optional<std::size_t> stream);

/// The address that Python's `data_ptr` gives for `storage`, or 0 if it is not offloaded. Only a
/// kernel of the op that has opened the storage gets another address than the home.
std::size_t visible_address(c10::StorageImpl& storage);

}  // namespace tms
