#include <torch/csrc/profiler/stubs/base.h>

#include "access/storages.h"
#include "adopt.h"
#include "callbacks.h"
#include "cuda/support.h"
#include "internals.h"

namespace tms {
namespace {

Report from(const core::Report& report) {
  return {count(report.bytes), count(report.copied), report.seconds};
}

/// Marks a switch for Nsight Systems.
class NvtxRange : Scoped {
 public:
  NvtxRange(std::string name, const Tags& tags) {
    if (stubs_->enabled()) {
      stubs_->rangePush(name.append(" ").append(c10::Join(", ", tags.names())).c_str());
    }
  }

  ~NvtxRange() {
    if (stubs_->enabled()) {
      stubs_->rangePop();
    }
  }

 private:
  const torch::profiler::impl::ProfilerStubs* stubs_ = torch::profiler::impl::cudaStubs();
};

/// Runs a switch that brings `incoming` back, with the out-of-memory callbacks behind it.
template <typename Switch>
Report bring_back(const Tags& incoming, const Switch& run) {
  const auto make_room = [&](int attempt) {
    Shortage shortage{"", device_at(core::last_exhausted_device()), 0};
    for (const std::string& tag : incoming.names().empty() ? tags() : incoming.names()) {
      if (is_paused(tag)) {
        shortage.tag = shortage.tag.empty() ? tag : shortage.tag;
        shortage.bytes += stats(tag).paused_bytes;
      }
    }
    return should_retry(shortage, attempt);
  };
  return from(retrying([&] { return cuda::before_switch(), checked(run); }, make_room));
}

template <typename Start>
Pending in_background(const Start& start) {
  cuda::before_switch();
  return Internals::pending(checked(start));
}

}  // namespace

Report pause(const Tags& tags) {
  const NvtxRange range("tms.pause", tags);
  cuda::before_switch();
  return from(checked([&] { return core::pause(Names(tags.names()).slice()); }));
}

Report pause_at_least(std::int64_t bytes, const Tags& tags) {
  TORCH_CHECK_VALUE(bytes >= 0, "tms: a pause cannot free a negative number of bytes");
  const NvtxRange range("tms.pause", tags);
  cuda::before_switch();
  return from(checked([&] { return core::pause_part(Names(tags.names()).slice(), bytes); }));
}

Report resume(const Tags& tags) {
  const NvtxRange range("tms.resume", tags);
  return bring_back(tags, [&] { return core::resume(Names(tags.names()).slice()); });
}

Report swap(const Tags& pause, const Tags& resume) {
  const NvtxRange range("tms.swap to", resume);
  const Names out(pause.names());
  return bring_back(resume, [&] { return core::swap(out.slice(), Names(resume.names()).slice()); });
}

Pending resume_async(const Tags& tags) {
  return in_background([&] { return core::resume_async(Names(tags.names()).slice()); });
}

Pending swap_async(const Tags& pause, const Tags& resume) {
  const Names out(pause.names());
  return in_background(
      [&] { return core::swap_async(out.slice(), Names(resume.names()).slice()); });
}

Pending wake(const Tags& tags) {
  return in_background([&] { return core::wake(Names(tags.names()).slice()); });
}

bool Pending::done() const {
  return !state_ || checked([&] { return state_->resume->is_done(); });
}

Report Pending::wait() const {
  const NvtxRange range("tms.wait", {});
  return state_ ? from(checked([&] { return state_->resume->wait(); })) : Report{};
}

void Pending::wait(c10::Stream stream) const {
  if (!state_ || stream.device_type() != c10::kCUDA || cuda::is_capturing(stream)) {
    wait();
    return;
  }
  checked([&] { state_->resume->hold(stream.device_index(), cuda::handle_of(stream)); });
}

void empty_cache() {
  cuda::before_switch();
  checked(core::trim_all);
  trim_malloc();
}

void remove(std::string_view tag) {
  cuda::before_switch();
  if (stats(tag).live_bytes > 0) {
    // Torch keeps the segments of a deleted graph until its cache is emptied.
    cuda::empty_torch_cache();
  }
  checked([&] { core::remove_tag(text(tag)); });
  access::reseal(std::string(tag));
}

void set_limit(std::string_view tag, std::optional<std::int64_t> bytes) {
  TORCH_CHECK_VALUE(bytes.value_or(0) >= 0, "tms: a limit cannot be negative");
  checked([&] { core::set_tag_limit(text(tag), bytes ? *bytes : SIZE_MAX); });
}

void set_disk_backup_dir(std::string_view directory) { core::set_disk_directory(bytes(directory)); }

void set_packing(std::string_view packing) {
  checked([&] { core::set_packing(text(packing)); });
}

}  // namespace tms
