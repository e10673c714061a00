#include "access/graphs.h"

#include <atomic>

#include "access/seal.h"
#include "access/storages.h"
#include "cuda/support.h"

namespace tms::access {
namespace {

std::set<GraphUses*>& collecting() {
  static auto* const all = new std::set<GraphUses*>;
  return *all;
}

std::atomic<std::size_t> collecting_count{0};

}  // namespace

GraphUses::GraphUses() {
  const std::scoped_lock lock(mutex());
  collecting().insert(this);
  collecting_count = collecting().size();
}

GraphUses::~GraphUses() { end_capture(); }

bool GraphUses::end_capture() {
  const std::scoped_lock lock(mutex());
  collecting().erase(this);
  collecting_count = collecting().size();
  demand_.reset();
  return !by_tag_.empty();
}

void GraphUses::before_replay() const {
  for (const auto& [tag, extents] : by_tag_) {
    if (!core::needs_waking(text(tag))) {
      continue;
    }
    for (const Extent extent : extents) {
      checked([&] { core::wait_for_resume(extent.start); });
      TORCH_CHECK(paused_tag_of(extent) != tag, paused_message(tag, "this CUDA graph uses memory"));
    }
  }
}

bool GraphUses::is_any_collecting() { return collecting_count.load(std::memory_order_relaxed) > 0; }

void GraphUses::note(c10::StorageImpl& storage) {
  if (is_any_collecting()) {
    note(storage.device(), whole_of(storage));
  }
}

void GraphUses::note(c10::Device device, Extent memory) {
  if (!is_any_collecting() || !device.is_cuda() ||
      !cuda::is_capturing(cuda::current_stream(device.index()))) {
    return;
  }
  const std::string tag(core::tag_of(memory.start));
  if (tag.empty()) {
    return;
  }
  const std::scoped_lock lock(mutex());
  for (GraphUses* uses : collecting()) {
    uses->by_tag_[tag].insert(memory);
  }
}

}  // namespace tms::access
