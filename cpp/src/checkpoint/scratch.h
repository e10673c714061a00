/// CPU memory in scratch files, for a loader whose results need not fit in RAM.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tms {

/// Says whether large CPU tensors that are made inside the region with this id are in scratch
/// files.
void use_scratch_files(std::int64_t region, bool is_on);

/// Null if this allocation is not to be in a scratch file.
void* allocate_scratch(std::size_t len);

/// Frees `data` if it is in a scratch file, and returns whether it was.
bool free_scratch(void* data);

}  // namespace tms
