/// What the library does for a Python host alone.
#pragma once

#include <c10/util/FunctionRef.h>

#include <cstdint>

namespace tms::python {

/// What decides whether a region applies at a given moment.
enum class Owner : std::uint8_t {
  Context,    ///< A `ContextVar`, which is set in one task and in the tasks that it starts.
  Generator,  ///< A generator's frame, which must be running.
};

/// Makes one of this thread's regions apply only while its owner, `object`, is running. The caller
/// keeps `object` alive until the region is closed.
void bind_region(std::uint64_t id, Owner owner, void* object);

void close_region(std::uint64_t id);

/// Suspends this thread's bound regions whose owners are not running, and resumes the others.
///
/// Python tells no one when it switches between coroutines, so this is called before each use of
/// the regions. It takes the GIL, but only on a thread that has a bound region.
void refresh_regions() noexcept;

/// The same, unless an op is running without the GIL. Such an op may hold a lock, such as a random
/// generator's, that the holder of the GIL is waiting for. The regions were refreshed as it began.
void refresh_regions_in_allocator() noexcept;

/// Has every other thread stop quietly if it returns from an op while this thread is shutting the
/// interpreter down.
void park_at_exit();

/// Runs `wait`. If this thread has the GIL, it lets go of it meanwhile.
void without_gil(c10::function_ref<void()> wait);

}  // namespace tms::python
