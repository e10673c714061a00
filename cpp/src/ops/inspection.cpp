#include <mutex>

#include "ops/define.h"

namespace tms::ops {
namespace {

/// Holds events for Python. A tensor may be freed under any lock, or with an exception pending, so
/// Python cannot be called there and then.
class EventQueue {
 public:
  using Event = std::tuple<bool, std::string, c10::Device, std::int64_t, std::int64_t>;

  static EventQueue& get() {
    static auto* const queue = new EventQueue;
    return *queue;
  }

  void set_open(bool is_open) {
    const auto post = [this](const MemoryEvent& event) {
      const std::scoped_lock lock(mutex_);
      events_.emplace_back(event.kind == MemoryEvent::Kind::Allocate, event.tag, event.device,
                           count(address(event.address)), count(event.bytes));
    };
    subscription_ = is_open ? observe(post) : Subscription();
  }

  std::vector<Event> take() {
    const std::scoped_lock lock(mutex_);
    return std::exchange(events_, {});
  }

 private:
  std::mutex mutex_;
  std::vector<Event> events_;
  Subscription subscription_;
};

}  // namespace

TORCH_LIBRARY_FRAGMENT(tms, library) {
  define(library, "tags() -> str[]", [] { return tags(); });
  define(library, "is_paused(str tag) -> bool", [](Name tag) { return is_paused(tag); });
  define(library, "stats(str? tag=None) -> Dict(str, int)", [](MaybeName tag) {
    return figures(checked([&] { return tag ? core::stats(text(*tag)) : core::overall_stats(); }));
  });
  define(library, "reset_peak_stats(str? tag=None) -> ()",
         [](MaybeName tag) { reset_peak_stats(one_or_all(tag)); });
  define(library, "device_stats(Device device) -> Dict(str, int)", [](c10::Device device) {
    const DeviceStats stats = device_stats(device);
    return figures(FigureList{{"total_bytes", stats.total_bytes},
                              {"free_bytes", stats.free_bytes},
                              {"tms_bytes", stats.tms_bytes},
                              {"torch_bytes", stats.torch_bytes},
                              {"other_bytes", stats.other_bytes}});
  });
  define(library, "start_trace(str path) -> ()", [](Name path) { start_trace(path); });
  define(library, "stop_trace() -> ()", [] { stop_trace(); });

  define(library, "_host_headroom() -> int", [] { return count(core::host_headroom()); });
  define(library, "_timeline(str path, bool partial) -> str", [](Name path, bool partial) {
    return std::string(checked([&] { return core::trace_timeline(bytes(path), partial); }));
  });
  define(library, "_replay(str path, bool partial) -> (int, float, Dict(str, int))",
         [](Name path, bool partial) {
           const core::Replay run =
               checked([&] { return core::replay_trace(bytes(path), partial); });
           return std::tuple(count(run.events), run.seconds, figures(run.stats));
         });
  define(library, "_collect_events(bool on) -> ()",
         [](bool on) { EventQueue::get().set_open(on); });
  define(library, "_take_events() -> ((bool, str, Device, int, int)[])",
         [] { return EventQueue::get().take(); });
}

}  // namespace tms::ops
