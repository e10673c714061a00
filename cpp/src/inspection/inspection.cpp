#include "inspection/inspection.h"

#include <map>
#include <set>

#include "base/storage.h"
#include "cuda/support.h"

namespace tms {
namespace {

Stats from(const rust::Vec<core::Figure>& figures) {
  return filled<Stats>(figures, {{"live_bytes", &Stats::live_bytes},
                                 {"resident_bytes", &Stats::resident_bytes},
                                 {"paused_bytes", &Stats::paused_bytes},
                                 {"host_bytes", &Stats::host_bytes},
                                 {"disk_bytes", &Stats::disk_bytes},
                                 {"checkpoint_bytes", &Stats::checkpoint_bytes},
                                 {"peak_live_bytes", &Stats::peak_live_bytes},
                                 {"peak_resident_bytes", &Stats::peak_resident_bytes},
                                 {"efficiency_percent", &Stats::efficiency_percent},
                                 {"pauses", &Stats::pauses},
                                 {"allocations", &Stats::allocations},
                                 {"frees", &Stats::frees},
                                 {"stitches", &Stats::stitches},
                                 {"stitch_microseconds", &Stats::stitch_microseconds},
                                 {"stream_waits", &Stats::stream_waits},
                                 {"driver_calls", &Stats::driver_calls}});
}

}  // namespace

std::vector<std::string> tags() {
  const rust::Vec<rust::String> names = core::tags();
  return {names.begin(), names.end()};
}

bool is_paused(std::string_view tag) {
  return checked([&] { return core::is_paused(text(tag)); });
}

Stats stats() { return from(checked(core::overall_stats)); }

Stats stats(std::string_view tag) {
  return from(checked([&] { return core::stats(text(tag)); }));
}

void reset_peak_stats(const Tags& tags) {
  checked([&] { core::reset_peaks(Names(tags.names()).slice()); });
}

DeviceStats device_stats(c10::Device device) {
  TORCH_CHECK_VALUE(device.is_cuda(), "tms: only a CUDA device has these statistics, not ", device);
  return cuda::device_stats(device.index());
}

std::optional<std::string> tag_of(const at::Tensor& tensor) {
  c10::StorageImpl* storage = storage_of(tensor);
  std::string tag(storage != nullptr ? core::tag_of(start_of(*storage)) : rust::String());
  return tag.empty() ? std::nullopt : std::optional(std::move(tag));
}

Coverage coverage(const NamedTensors& tensors) {
  Coverage result;
  std::map<std::string, std::int64_t> by_tag;
  std::set<Extent> seen;
  for (const auto& [name, tensor] : tensors) {
    TORCH_CHECK_VALUE(tensor.has_storage(), "tms: \"", name, "\" is a ", tensor.layout(),
                      " tensor; pass the dense tensors that it is made of");
    const Extent extent = extent_of(tensor);
    if (extent.start == 0 || extent.len == 0 || !seen.insert(extent).second) {
      continue;
    }
    const std::optional<std::string> tag = tag_of(tensor);
    if (!tag) {
      result.untagged.emplace_back(name, extent.len);
      continue;
    }
    by_tag[*tag] += count(extent.len);
    if (core::backup_at(extent.start).backup == core::Backup::None) {
      result.discarded.emplace_back(name, extent.len);
    }
  }
  result.tags.assign(by_tag.begin(), by_tag.end());
  return result;
}

std::vector<LogEntry> take_log() {
  std::vector<LogEntry> entries;
  for (const core::LogEntry& entry : core::take_log()) {
    entries.push_back({entry.level, entry.time, std::string(entry.message)});
  }
  return entries;
}

void start_trace(std::string_view path) {
  checked([&] { core::start_trace(bytes(path)); });
}

void stop_trace() { checked(core::stop_trace); }

}  // namespace tms
