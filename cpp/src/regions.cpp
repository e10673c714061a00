#include "cpu_allocator.h"
#include "cuda/support.h"
#include "python.h"
#include "scopes.h"

namespace tms {
namespace {

/// An exit fails if an op has left the scope already, or if a resume has failed and been logged.
template <typename Exit>
void leave(Exit exit) noexcept {
  try {
    exit();
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch)
  }
}

}  // namespace

static_assert(static_cast<int>(Backup::Host) == static_cast<int>(core::Backup::Host) &&
              static_cast<int>(Backup::Disk) == static_cast<int>(core::Backup::Disk) &&
              static_cast<int>(Backup::Mapped) == static_cast<int>(core::Backup::Mapped));

Backup parse_backup(std::string_view name) {
  return static_cast<Backup>(checked([&] { return core::parse_backup(text(name)); }));
}

rust::Box<core::Route> make_route(std::string_view tag, Backup backup, Retain retain) {
  TORCH_CHECK_VALUE(backup <= Backup::Mapped, "tms: unknown backup kind ",
                    static_cast<int>(backup));
  const auto kind = static_cast<core::Backup>(backup);
  return checked([&] { return core::route(text(tag), {kind, retain == Retain::Yes}); });
}

core::Devices covered(std::optional<c10::Device> device) {
  const c10::Device chosen = device.value_or(cuda::is_available() ? c10::kCUDA : c10::kCPU);
  if (chosen.is_cpu()) {
    require_cpu_allocator();
    return {kCpu, false};
  }
  TORCH_CHECK_VALUE(chosen.is_cuda(), "tms: only CPU and CUDA tensors can be paused, not ", chosen);
  cuda::require_allocator(chosen.index());
  return {chosen.index(), !chosen.has_index()};
}

std::uint64_t enter_region(std::string_view tag, Backup backup, Retain retain,
                           std::optional<c10::Device> device) {
  const core::Devices devices = covered(device);
  python::refresh_regions();
  return core::enter_region(*make_route(tag, backup, retain), devices);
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

void enter_graph_region(std::string_view tag, Backup backup, c10::MempoolId_t pool) {
  covered(c10::kCUDA);
  cuda::enter_graph_region(tag, make_route(tag, backup, Retain::No), pool);
}

void capture_all(std::string_view tag, Backup backup, Retain retain,
                 std::optional<c10::Device> device) {
  const core::Devices devices = covered(device);
  core::capture_all(*make_route(tag, backup, retain), devices);
}

void stop_capture() { core::stop_capture(); }

Region::Region(std::string_view tag, Backup backup, Retain retain,
               std::optional<c10::Device> device) {
  enter_region(tag, backup, retain, device);
}

Region::~Region() { leave(exit_region); }

Outside::Outside() { enter_outside(); }

Outside::~Outside() { leave(exit_region); }

GraphRegion::GraphRegion(std::string_view tag, Backup backup, c10::MempoolId_t pool) {
  enter_graph_region(tag, backup, pool);
}

GraphRegion::~GraphRegion() { leave(cuda::exit_graph_region); }

Guard::Guard() { enter_guard(); }

Guard::~Guard() { leave(exit_guard); }

Overlap::Overlap(const Tags& tags) { enter_overlap(tags); }

Overlap::~Overlap() { leave(exit_overlap); }

}  // namespace tms
