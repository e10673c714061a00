#include "access/observer.h"
#include "base/python.h"
#include "cuda/support.h"
#include "regions/cpu_allocator.h"
#include "regions/scopes.h"

namespace tms {
namespace {

thread_local int guard_depth = 0;

/// An exit fails if an op has left the scope already, or if a resume has failed and been logged.
template <typename Exit>
void leave(Exit exit) noexcept {
  try {
    exit();
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch)
  }
}

std::uint64_t enter_route(const core::Route& route, core::Devices devices) {
  python::refresh_regions();
  const std::uint64_t id = core::enter_region(route, devices);
  access::observe_outputs();
  return id;
}

}  // namespace

static_assert(static_cast<int>(Backup::Host) == static_cast<int>(core::Backup::Host) &&
              static_cast<int>(Backup::Disk) == static_cast<int>(core::Backup::Disk) &&
              static_cast<int>(Backup::Mapped) == static_cast<int>(core::Backup::Mapped) &&
              static_cast<int>(Backup::Auto) == static_cast<int>(core::Backup::Auto));

std::optional<Backup> parse_backup(const std::optional<std::string>& name) {
  if (!name) {
    return std::nullopt;
  }
  return static_cast<Backup>(checked([&] { return core::parse_backup(text(*name)); }));
}

core::Policy policy_for(std::string_view tag, std::optional<Backup> backup,
                        std::optional<Retain> retain, std::size_t start) {
  const Backup kind = backup.value_or(Backup::Auto);
  TORCH_CHECK_VALUE(kind <= Backup::Auto, "tms: unknown backup kind ", static_cast<int>(kind));
  core::Policy asked{static_cast<core::Backup>(kind), core::Retain::Auto};
  if (retain) {
    asked.retain = *retain == Retain::Yes ? core::Retain::Yes : core::Retain::No;
  }
  return core::policy_for(text(tag), start, backup.has_value(), asked);
}

rust::Box<core::Route> make_route(std::string_view tag, core::Policy policy) {
  return checked([&] { return core::route(text(tag), policy); });
}

c10::Device or_default(std::optional<c10::Device> device) {
  return device ? *device : c10::Device(cuda::is_available() ? c10::kCUDA : c10::kCPU);
}

core::Devices covered(std::optional<c10::Device> device) {
  const c10::Device chosen = or_default(device);
  if (chosen.is_cpu()) {
    require_cpu_allocator();
    return {kCpu, false};
  }
  TORCH_CHECK_VALUE(chosen.is_cuda(), "tms: only CPU and CUDA tensors can be paused, not ", chosen);
  cuda::require_allocator(chosen.index());
  return {chosen.index(), !chosen.has_index()};
}

std::uint64_t enter_region(std::string_view tag, core::Policy policy,
                           std::optional<c10::Device> device) {
  const core::Devices devices = covered(device);
  return enter_route(*make_route(tag, policy), devices);
}

std::uint64_t enter_outside() {
  python::refresh_regions();
  return core::enter_outside();
}

void exit_region() {
  python::refresh_regions();
  checked(core::exit_region);
}

std::vector<std::int64_t> current_regions() {
  python::refresh_regions();
  const rust::Vec<std::uint64_t> ids = core::current_regions();
  return {ids.begin(), ids.end()};
}

void join_regions(c10::ArrayRef<std::int64_t> ids) {
  for (const std::int64_t id : ids) {
    core::join_region(id);
  }
}

void enter_graph_region(std::string_view tag, core::Policy policy, c10::MempoolId_t pool) {
  covered(c10::kCUDA);
  cuda::enter_graph_region(tag, make_route(tag, policy), pool);
}

void capture_all(std::string_view tag, core::Policy policy, std::optional<c10::Device> device) {
  const core::Devices devices = covered(device);
  core::capture_all(*make_route(tag, policy), devices);
  access::observe_outputs();
}

void capture_all(std::string_view tag, std::optional<Backup> backup, std::optional<Retain> retain,
                 std::optional<c10::Device> device) {
  capture_all(tag, policy_for(tag, backup, retain), device);
}

void stop_capture() { core::stop_capture(); }

void enter_guard() {
  ++guard_depth;
  core::raise_guard();
}

void exit_guard() {
  TORCH_CHECK(guard_depth > 0, "tms: cannot exit a guard: this thread has not entered one");
  --guard_depth;
  core::lower_guard();
}

PolicyRegion::PolicyRegion(std::string_view tag, core::Policy policy, c10::Device device) {
  const core::Devices devices = covered(device);
  enter_route(*checked([&] { return core::side_route(text(tag), policy); }), devices);
}

PolicyRegion::~PolicyRegion() { leave(exit_region); }

Region::Region(std::string_view tag, std::optional<Backup> backup, std::optional<Retain> retain,
               std::optional<c10::Device> device) {
  enter_region(tag, policy_for(tag, backup, retain), device);
}

Region::~Region() { leave(exit_region); }

Outside::Outside() { enter_outside(); }

Outside::~Outside() { leave(exit_region); }

GraphRegion::GraphRegion(std::string_view tag, std::optional<Backup> backup, c10::MempoolId_t pool,
                         std::optional<Retain> retain) {
  enter_graph_region(tag, policy_for(tag, backup, retain), pool);
}

GraphRegion::~GraphRegion() { leave(cuda::exit_graph_region); }

Guard::Guard() { enter_guard(); }

Guard::~Guard() { leave(exit_guard); }

Overlap::Overlap(const Tags& tags) { enter_overlap(tags); }

Overlap::~Overlap() { leave(exit_overlap); }

}  // namespace tms
