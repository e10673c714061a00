#include "switching/switching.h"

#include <torch/csrc/profiler/stubs/base.h>

#include "access/storages.h"
#include "adopt/adopt.h"
#include "base/internals.h"
#include "cuda/support.h"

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

/// Lends `request` to `call` in the core's terms.
template <typename Call>
auto submit(const Switch& request, const Call& call) {
  const Names pause(request.pause.names);
  const Names resume(request.resume.names);
  const core::Switch lent{pause.slice(),
                          request.pause.is_all,
                          resume.slice(),
                          request.resume.is_all,
                          request.amount.has_value(),
                          request.amount.value_or(0),
                          {request.discarded.data(), request.discarded.size()}};
  cuda::before_switch();
  return checked([&] { return call(lent); });
}

Report run_pause(const Tags& tags, std::optional<std::size_t> amount) {
  const NvtxRange range("tms.pause", tags);
  return from(submit({named_or_all(tags), {}, amount}, core::run_switch));
}

}  // namespace

Pending start(const Switch& request) {
  return Internals::pending(submit(request, core::start_switch));
}

Report pause(const Tags& tags) { return run_pause(tags, std::nullopt); }

Report pause_at_least(std::int64_t bytes, const Tags& tags) {
  TORCH_CHECK_VALUE(bytes >= 0, "tms: a pause cannot free a negative number of bytes");
  return run_pause(tags, bytes);
}

Report resume(const Tags& tags) {
  const NvtxRange range("tms.resume", tags);
  return from(submit({{}, named_or_all(tags)}, core::run_switch));
}

Report swap(const Tags& pause, const Tags& resume) {
  const NvtxRange range("tms.swap to", resume);
  return from(submit({{pause.names()}, {resume.names()}}, core::run_switch));
}

Pending resume_async(const Tags& tags) { return start({{}, named_or_all(tags)}); }

Pending swap_async(const Tags& pause, const Tags& resume) {
  return start({{pause.names()}, {resume.names()}});
}

Pending wake(const Tags& tags) {
  cuda::before_switch();
  return Internals::pending(checked([&] { return core::wake(Names(tags.names()).slice()); }));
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
