/// The baseline: what a good engineer would write without tms.
///
/// Each weight has a pinned copy, so an eviction copies nothing and leaves the memory in torch's
/// cache. A load copies on a side stream, and requests compute each layer as soon as it arrives.
/// As in tms, one thread loads the missing models one at a time, in the order of their first
/// requests, and evicts the least recently used model, preferring one that is idle.
#pragma once

#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <condition_variable>
#include <list>
#include <mutex>
#include <thread>
#include <tuple>
#include <utility>

#include "model.h"

class Baseline {
 public:
  Baseline(const std::vector<Weights>& pinned, c10::Device device)
      : device_(device), stream_(side_stream(device)), slots_(pinned.size()) {
    for (std::size_t model = 0; model < pinned.size(); ++model) {
      slots_[model].pinned = pinned[model];
    }
    loader_ = std::thread([this] { serve(); });
  }

  ~Baseline() {
    {
      const std::scoped_lock lock(mutex_);
      is_closed_ = true;
    }
    loader_wakeup_.notify_one();
    loader_.join();
  }

  Booking operator()(int model) {
    Slot& slot = slots_.at(model);
    std::unique_lock lock(mutex_);
    const bool is_hit = slot.state == State::Ready;
    if (is_hit || slot.state == State::Loading) {
      ++slot.users;
    } else {
      if (slot.waiters++ == 0) {
        line_.push_back(&slot);
        loader_wakeup_.notify_one();
      }
      slot.admitted.wait(lock, [&, before = slot.admissions] { return slot.admissions != before; });
    }
    Booking booking{slot.weights, is_hit, {nullptr, [this, &slot](void*) { release(slot); }}};
    if (slot.state == State::Loading) {
      booking.arrivals = slot.arrivals;
    }
    return booking;
  }

 private:
  /// A draining model takes no new requests, because its memory is wanted.
  enum class State : std::uint8_t { Absent, Loading, Ready, Draining };

  struct Slot {
    Weights pinned;
    Weights weights;
    std::vector<c10::Event> arrivals;
    State state = State::Absent;
    int users = 0;
    int waiters = 0;
    std::int64_t last_used = 0;
    std::int64_t admissions = 0;
    std::condition_variable admitted;
  };

  /// The request has its answer by now, so no queued kernel still reads the weights.
  void release(Slot& slot) {
    const std::scoped_lock lock(mutex_);
    slot.last_used = ++clock_;
    if (--slot.users == 0) {
      loader_wakeup_.notify_one();
    }
  }

  /// Makes users of all the waiters at once, so that no eviction comes before they wake.
  void admit(Slot& slot, State state) {
    slot.state = state;
    slot.users += std::exchange(slot.waiters, 0);
    ++slot.admissions;
    line_.remove(&slot);
    slot.admitted.notify_all();
  }

  void serve() {
    const c10::OptionalStreamGuard guard(stream_);
    std::unique_lock lock(mutex_);
    while (true) {
      loader_wakeup_.wait(lock, [&] { return is_closed_ || !line_.empty(); });
      if (is_closed_) {
        return;
      }
      Slot& slot = *line_.front();
      make_room(lock);
      lock.unlock();
      queue_copies(slot);
      lock.lock();
      admit(slot, State::Loading);
      lock.unlock();
      current_stream(device_).synchronize();
      lock.lock();
      slot.state = State::Ready;
      slot.last_used = ++clock_;
    }
  }

  void make_room(std::unique_lock<std::mutex>& lock) {
    const auto is_resident = [](const Slot& slot) { return slot.state != State::Absent; };
    const auto rank = [&](const Slot& it) {
      return std::tuple(!is_resident(it), it.users > 0, it.state != State::Draining, it.last_used);
    };
    const auto goes_first = [&](const Slot& a, const Slot& b) { return rank(a) < rank(b); };
    while (std::count_if(slots_.begin(), slots_.end(), is_resident) >= kResident) {
      Slot& victim = *std::min_element(slots_.begin(), slots_.end(), goes_first);
      if (victim.users == 0) {
        victim.state = State::Absent;
        victim.weights.clear();
      } else {
        victim.state = State::Draining;
        loader_wakeup_.wait(lock);
      }
    }
    for (Slot& slot : slots_) {
      if (slot.state == State::Draining) {
        admit(slot, State::Ready);
      }
    }
  }

  void queue_copies(Slot& slot) const {
    slot.arrivals.clear();
    for (const at::Tensor& pinned : slot.pinned) {
      slot.weights.push_back(
          pinned.to(device_, pinned.scalar_type(), /*non_blocking=*/true, /*copy=*/true));
      if (stream_) {
        slot.arrivals.emplace_back(device_.type()).record(*stream_);
      }
    }
  }

  c10::Device device_;
  std::optional<c10::Stream> stream_;
  std::vector<Slot> slots_;
  std::mutex mutex_;
  std::condition_variable loader_wakeup_;
  /// The models that requests are waiting for, oldest first.
  std::list<Slot*> line_;
  std::int64_t clock_ = 0;
  bool is_closed_ = false;
  std::thread loader_;
};
