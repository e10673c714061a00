/// Keeping torch's profiler away from seals.
///
/// The profiler notes the address of each tensor that it sees. It does not expect that to throw:
/// with `with_stack` the process would abort, and with `record_shapes` the profile would be lost.
#pragma once

namespace tms::access {

/// Sets whether the profiler is shown an open stand-in for each tensor in a tag. It needs
/// `mutex()`.
void set_profiler_hook(bool is_on);

}  // namespace tms::access
