/// The two halves of each scoped object, for the ops, which have no scopes.
#pragma once

#include <tms/tms.h>

#include "base/bridge.h"

namespace tms {

std::optional<Backup> parse_backup(const std::optional<std::string>& name);

/// The policy for memory in `tag`, from what the caller has chosen. `start` is where it is now, or
/// 0.
core::Policy policy_for(std::string_view tag, std::optional<Backup> backup,
                        std::optional<Retain> retain, std::size_t start = 0);

rust::Box<core::Route> make_route(std::string_view tag, core::Policy policy);

/// Checks that tensors on `device` would really reach the core.
core::Devices covered(std::optional<c10::Device> device);

/// A CUDA device if there is one, else the CPU. Finding that out starts the CUDA driver.
c10::Device or_default(std::optional<c10::Device> device);

/// These two return the region's id.
std::uint64_t enter_region(std::string_view tag, core::Policy policy,
                           std::optional<c10::Device> device);
std::uint64_t enter_outside();
void exit_region();

/// A `Region` with a policy that is settled, and that does not become the tag's own.
class PolicyRegion : Scoped {
 public:
  PolicyRegion(std::string_view tag, core::Policy policy, c10::Device device);
  ~PolicyRegion();
};

void capture_all(std::string_view tag, core::Policy policy, std::optional<c10::Device> device);

void enter_graph_region(std::string_view tag, core::Policy policy, c10::MempoolId_t pool);

void enter_guard();
void exit_guard();

void enter_overlap(const Tags& tags);
/// Throws the resume's failure, unless an op has thrown it already.
void exit_overlap();

}  // namespace tms
