#pragma once

#include <c10/core/Allocator.h>

namespace tms {

/// Throws unless torch asks tms for CPU memory.
void require_cpu_allocator();

/// What frees a CPU block of the core's.
c10::DeleterFnPtr cpu_deleter();

}  // namespace tms
