/// The two halves of each scoped object, for the ops, which have no scopes.
#pragma once

#include <tms/tms.h>

#include "bridge.h"

namespace tms {

Backup parse_backup(std::string_view name);
rust::Box<core::Route> make_route(std::string_view tag, Backup backup, Retain retain);

/// Checks that tensors on `device` would really reach the core.
core::Devices covered(std::optional<c10::Device> device);

/// These two return the region's id.
std::uint64_t enter_region(std::string_view tag, Backup backup, Retain retain,
                           std::optional<c10::Device> device);
std::uint64_t enter_outside();
void exit_region();

void enter_graph_region(std::string_view tag, Backup backup, c10::MempoolId_t pool);

void enter_guard();
void exit_guard();
/// Guards this thread for good if `TMS_GUARD` says so.
void guard_if_requested();

void enter_overlap(const Tags& tags);
/// Throws the resume's failure, unless an op has thrown it already.
void exit_overlap();

}  // namespace tms
