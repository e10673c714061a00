/// Sealing a storage: torch then throws when anything asks for the storage's address, on any
/// thread.
///
/// Every kernel has to ask, so a seal stops all use of the memory. Shapes and views do not ask, and
/// an open storage pays nothing.
#pragma once

#include <c10/core/StorageImpl.h>

#include <mutex>
#include <string>

namespace tms::access {

/// Guards the tables of this folder, and each change of an offloaded storage's owner. No lock but a
/// heap's is taken under it, and no storage is destroyed under it.
std::mutex& mutex();

/// Seals `storage`, whose error will say `message` from now on.
void seal(c10::StorageImpl& storage, const std::string& message);

/// Seals a storage that has a message already, or opens one.
void set_sealed(c10::StorageImpl& storage, bool is_sealed);

bool is_sealed(c10::StorageImpl& storage);

/// Changes the storage's address, and keeps the owner of its memory.
void point(c10::StorageImpl& storage, void* data);

}  // namespace tms::access
