/// The core's objects behind the public handles.
#pragma once

#include <tms/tms.h>

#include "base/bridge.h"

namespace tms {

struct Pending::State {
  rust::Box<core::Pending> resume;
};

struct Lease::State {
  /// A shared residency, which must stay in its group for as long as a lease on its tags exists.
  std::shared_ptr<const void> member;
  rust::Box<core::Lease> lease;
};

struct Residency::State {
  rust::Box<core::Residency> residency;
  bool is_shared;
};

class WeightSet;

/// It keeps nothing alive, so that deleting a model ends its offload.
struct OffloadState {
  std::string tag;
  std::weak_ptr<WeightSet> set;
};

struct Offload::State : OffloadState {};

struct Internals {
  /// `task` tells an event loop's tasks apart. It is 0 if the calling thread will wait.
  static Lease request(const Residency& residency, rust::Slice<const rust::Str> tags,
                       std::uint64_t task, Readiness readiness) {
    const bool is_early = readiness == Readiness::Arriving;
    Lease lease;
    lease.state_ = std::make_shared<Lease::State>(Lease::State{
        residency.state_->is_shared ? residency.state_ : nullptr,
        checked([&] { return residency.state_->residency->request(tags, task, is_early); })});
    return lease;
  }

  static rust::Vec<core::Figure> figures(const Residency& residency) {
    return checked([&] { return residency.state_->residency->occupancy(); });
  }

  static rust::Vec<core::Figure> figures(const Offload& offload);

  /// Null once the offload has ended.
  static std::shared_ptr<WeightSet> set(const Offload& offload) {
    return offload.state_ ? offload.state_->set.lock() : nullptr;
  }

  static Offload offload(OffloadState state) {
    Offload offload;
    offload.state_ = std::make_shared<Offload::State>(Offload::State{std::move(state)});
    return offload;
  }

  static Pending pending(rust::Box<core::Pending> switches) {
    Pending pending;
    pending.state_ = std::make_shared<Pending::State>(Pending::State{std::move(switches)});
    return pending;
  }

  /// The bytes that have yet to arrive, or -1 if the switch has not begun or has ended.
  static std::int64_t outstanding(const Pending& pending) {
    return count(checked([&] { return pending.state_->resume->outstanding(); }));
  }

  static void cancel(const Pending& pending) {
    checked([&] { pending.state_->resume->cancel(); });
  }

  static std::string obstacles(const Lease& lease) {
    return std::string(checked([&] { return lease.state_->lease->obstacles(); }));
  }

  /// Has `core::take_completions` return `token` once the wait is over.
  static void notify(const Lease& lease, std::int64_t token) {
    checked([&] { lease.state_->lease->notify(token); });
  }

  static void notify(const Pending& pending, std::int64_t token) {
    checked([&] { pending.state_->resume->notify(token); });
  }
};

}  // namespace tms
