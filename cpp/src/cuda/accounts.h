#pragma once

#include <array>
#include <atomic>
#include <limits>
#include <map>
#include <mutex>

#include "base/bridge.h"
#include "cuda/forwarding.h"

namespace tms::cuda {

enum class Side : std::uint8_t { Torch, Tms };

/// One set of statistics, and one limit, for torch's allocator and the core together.
///
/// The peak of a sum is not the sum of the peaks. But while only one side is changing it is, so
/// whenever the other side takes its turn, both peaks are added up and started anew. The limit is
/// shared out at the same moments. A program that stays on one side pays one load per call.
class Accounts {
 public:
  using Index = c10::DeviceIndex;

  explicit Accounts(CUDAAllocator& inner) : inner_(inner) {}

  /// Until a device is opened, it is torch's alone.
  void open(Index device);
  [[nodiscard]] bool is_open(Index device) const {
    return device >= 0 && is_open_.at(device).load(std::memory_order_acquire);
  }
  std::vector<Index> open_devices();

  /// To be called before `side` allocates or frees.
  void turn_to(Side side) noexcept {
    if (side_.load(std::memory_order_relaxed) != side) {
      change_sides(side);
    }
  }

  caching::DeviceStats stats(Index device);
  void reset_peaks(Index device);
  void reset_history(Index device);
  double fraction(Index device);
  void set_fraction(Index device, double fraction);
  void count_failure(Index device, int change);

  /// Has the core give back what it does not use, and returns whether that was anything.
  bool trim(Index device);

  /// Tells the profiler, if it is listening.
  void report(Index device, void* data, std::int64_t change) noexcept;
  void report_failure(Index device, size_t len);

 private:
  struct Account {
    /// Only the peaks count: the highest of the turns that have ended.
    caching::DeviceStats past;
    std::int64_t failures = 0;
    double fraction = 1;
    double torch_fraction = 1;
    double total = 0;
  };

  void change_sides(Side side) noexcept;
  caching::DeviceStats settle(Index device, Account& account);

  CUDAAllocator& inner_;
  std::atomic<Side> side_{Side::Torch};
  std::array<std::atomic<bool>, std::numeric_limits<Index>::max() + 1> is_open_{};
  std::mutex mutex_;
  std::map<Index, Account> accounts_;
};

}  // namespace tms::cuda
