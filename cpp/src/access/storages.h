/// The storages that lie in tags, whose seals follow the core's switches.
///
/// An allocator never sees the storage that gets its block. So a block is first *expected*, and its
/// storage is *noted* when an op returns it or tms makes it. Until then the block is *unseen*.
#pragma once

#include <c10/core/StorageImpl.h>

#include <string>

namespace tms::access {

/// Who has asked for a block.
enum class Requester : bool { Torch, OtherLibrary };

void expect_storage(std::size_t start, std::size_t len, Requester requester);

/// It does nothing for a storage that is in no tag, or that is offloaded.
void note_storage(c10::StorageImpl& storage);

/// Says that another library has the storage's address, and may give it back to torch.
void note_export(c10::StorageImpl& storage);

/// Call this before the block at `start` is freed.
void forget_storages(std::size_t start);

/// Seals or opens each storage of `tag`, as the core says.
void reseal(const std::string& tag);

/// The same for one storage, which it notes.
void reseal(c10::StorageImpl& storage);

/// Whether a paused tag may have storages that are not sealed because no one has seen them.
bool has_unseen_paused();

/// Whether a block that torch has asked for has been found unseen at a pause, since the last call.
bool take_search_request();

/// The error for a use of `tag` while it is paused.
std::string paused_message(const std::string& tag, const char* subject = "this tensor is");

}  // namespace tms::access
