/// What must happen before an op uses a tensor: nothing, a wait, a load or a refusal.
///
/// Ops are seen through torch's `RecordFunction` callbacks, which cover every thread and change no
/// dispatch key. A callback is registered only while something needs it, and the first op that
/// finds it idle removes it. A paused tensor needs none, because its seal refuses.
#pragma once

#include <c10/core/StorageImpl.h>
#include <c10/core/Stream.h>

#include <atomic>
#include <cstdint>
#include <optional>

namespace tms::access {

/// Ops' inputs are observed while a tag is arriving and while a paused tag has unseen storages.
/// Their outputs are observed while a region is open.
enum class Observed : std::uint8_t { Inputs, Outputs };

void add_demand(Observed what);
void drop_demand(Observed what);

/// Has inputs or outputs observed for as long as it exists.
template <Observed What>
class Demand {
 public:
  Demand() { add_demand(What); }
  Demand(const Demand& /*other*/) : Demand() {}
  Demand& operator=(const Demand&) = default;
  ~Demand() { drop_demand(What); }
};

using InputDemand = Demand<Observed::Inputs>;
using OutputDemand = Demand<Observed::Outputs>;

/// Call these after making the callback needed in another way than by a demand.
void observe_inputs();
void observe_outputs();

bool are_inputs_needed();
bool are_outputs_observed();

/// Readies a storage for work on `stream`, by default the current one. If the storage is arriving,
/// that stream waits for it, or on the CPU the caller does. If it is paused, it stays sealed.
void before_use(c10::StorageImpl& storage, std::optional<c10::Stream> stream = std::nullopt);

/// How many ops, on all threads, are being refused.
extern std::atomic<int> refused_ops;

void throw_own_refusal();

/// Torch swallows what a callback throws. So a refused op fails at its first allocation, with the
/// error's own type, or else at the seal.
inline void throw_if_refused() {
  if (C10_UNLIKELY(refused_ops.load(std::memory_order_relaxed) > 0)) {
    throw_own_refusal();
  }
}

}  // namespace tms::access
