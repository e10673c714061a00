/// Keeping a storage in its tag when it is resized.
#pragma once

#include <c10/core/StorageImpl.h>

#include <string_view>

#include "base/bridge.h"

namespace tms {

/// The allocator that torch uses for this type of device, which is tms's own.
c10::Allocator& allocator_for(c10::DeviceType type);

/// Torch resizes a storage through the storage's allocator. This gives it one that allocates in
/// `tag`, whatever region is open then.
void resize_in_tag(c10::StorageImpl& storage, std::string_view tag, core::Policy policy);

/// Whether `resize_in_tag` has been called for `storage`.
bool is_resized_in_tag(const c10::StorageImpl& storage);

}  // namespace tms
