/// Seeing each op's tensors before the op runs, for the guard and for `Overlap`.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace tms::dispatch {

/// What an op does with the memory of one of its arguments.
enum class Access : std::uint8_t { None, Read, Write };

Access access_of(const c10::OperatorHandle& op, std::size_t index);

/// Until a matching `stop_watching`, an op on this thread waits for tensors that are arriving if an
/// `Overlap` is open, and throws for tensors that are paused.
void start_watching();
void stop_watching();

}  // namespace tms::dispatch
