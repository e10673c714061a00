/// Seeing each op's tensors before the op runs, for the guard and for `Overlap`.
#pragma once

namespace tms::dispatch {

/// Until a matching `stop_watching`, an op on this thread waits for tensors that are arriving if an
/// `Overlap` is open, and throws for tensors that are paused.
void start_watching();
void stop_watching();

}  // namespace tms::dispatch
