#include "cuda/snapshot.h"

#include <algorithm>

#include "base/bridge.h"

namespace tms::cuda {
namespace {

caching::SegmentInfo describe(c10::DeviceIndex device, const core::Segment& segment) {
  caching::SegmentInfo info;
  info.device = device;
  info.address = segment.start;
  info.total_size = segment.len;
  info.stream = pointer(segment.stream);
  info.is_large = !segment.is_small;
  info.is_expandable = true;
  size_t next = segment.start;
  const auto skip_to = [&](size_t start) {
    if (next < start) {
      info.blocks.emplace_back().size = start - next;
    }
  };
  for (const core::Block& block : segment.blocks) {
    skip_to(block.start);
    caching::BlockInfo& used = info.blocks.emplace_back();
    used.size = block.len;
    used.requested_size = block.requested;
    used.allocated = used.active = true;
    info.allocated_size += block.len;
    info.requested_size += block.requested;
    next = block.start + block.len;
  }
  skip_to(segment.start + segment.len);
  info.active_size = info.allocated_size;
  return info;
}

}  // namespace

void add_core_segments(c10::DeviceIndex device, std::vector<caching::SegmentInfo>& segments) {
  for (const core::Segment& segment : checked([&] { return core::segments(device); })) {
    segments.push_back(describe(device, segment));
  }
}

void drop_paused_segments(std::vector<caching::SegmentInfo>& segments) {
  const auto is_paused = [](const caching::SegmentInfo& segment) {
    return !core::paused_tag_of(segment.address, segment.total_size).empty();
  };
  segments.erase(std::remove_if(segments.begin(), segments.end(), is_paused), segments.end());
}

}  // namespace tms::cuda
