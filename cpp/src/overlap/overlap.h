/// Passes that compute with tensors while their resume goes on.
#pragma once

#include <c10/core/StorageImpl.h>
#include <tms/tms.h>

#include "base/bridge.h"

namespace tms::overlap {

/// Asks for the lease of a pass over `tags`.
rust::Box<core::PassLease> request_lease(const Tags& tags);

/// Opens a pass on this thread, which holds `lease` if it is given one.
void enter(const Tags& tags, std::optional<rust::Box<core::PassLease>> lease);

/// Notes the storage's place in the order of use of this thread's passes.
void note_use(c10::StorageImpl& storage);

/// Holds the current streams until all the tags of this thread's passes have arrived.
void before_any_use();

/// Says that an op has thrown a resume's failure, so that the end of the pass does not throw it
/// again.
void note_failure();

template <typename Wait>
void reporting_once(const Wait& wait) {
  try {
    wait();
  } catch (const c10::Error&) {
    note_failure();
    throw;
  }
}

}  // namespace tms::overlap
