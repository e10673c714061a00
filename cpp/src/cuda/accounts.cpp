#include "cuda/accounts.h"

#include <algorithm>

namespace tms::cuda {
namespace {

using c10::CachingAllocator::Stat;
using c10::CachingAllocator::StatArray;
using TorchStats = caching::DeviceStats;

void add(StatArray& stats, const std::array<core::Gauge, 3>& gauges) {
  for (size_t pool = 0; pool < stats.size(); ++pool) {
    stats.at(pool).current += gauges.at(pool).current;
    stats.at(pool).peak += gauges.at(pool).peak;
    stats.at(pool).allocated += gauges.at(pool).added;
    stats.at(pool).freed += gauges.at(pool).removed;
  }
}

void add(TorchStats& stats, const core::Ledger& ledger) {
  add(stats.allocation, ledger.blocks);
  add(stats.active, ledger.blocks);
  add(stats.allocated_bytes, ledger.allocated);
  add(stats.active_bytes, ledger.allocated);
  add(stats.requested_bytes, ledger.requested);
  add(stats.segment, ledger.extents);
  add(stats.reserved_bytes, ledger.reserved);
  stats.num_device_alloc += ledger.extents[0].added;
  stats.num_device_free += ledger.extents[0].removed;
}

void keep_peak(Stat& now, const Stat& past) { now.peak = std::max(now.peak, past.peak); }

void keep_peak(StatArray& now, const StatArray& past) {
  for (size_t pool = 0; pool < now.size(); ++pool) {
    keep_peak(now.at(pool), past.at(pool));
  }
}

void keep_peaks(TorchStats& now, const TorchStats& past) {
  for (const auto field : {&TorchStats::allocation, &TorchStats::segment, &TorchStats::active,
                           &TorchStats::inactive_split, &TorchStats::allocated_bytes,
                           &TorchStats::reserved_bytes, &TorchStats::active_bytes,
                           &TorchStats::inactive_split_bytes, &TorchStats::requested_bytes}) {
    keep_peak(now.*field, past.*field);
  }
  keep_peak(now.oversize_allocations, past.oversize_allocations);
  keep_peak(now.oversize_segments, past.oversize_segments);
#ifdef TMS_HAS_reserved_bytes_by_private_pools
  for (const auto& [pool, stats] : past.reserved_bytes_by_private_pools) {
    keep_peak(now.reserved_bytes_by_private_pools[pool], stats);
  }
#endif
}

std::int64_t reserved_by_core(c10::DeviceIndex device) {
  return checked([&] { return core::ledger(device, false); }).reserved[0].current;
}

}  // namespace

void Accounts::open(Index device) {
  checked([&] { core::probe(device); });
  const std::scoped_lock lock(mutex_);
  if (!is_open(device)) {
    Account account;
    account.fraction = account.torch_fraction = inner_.getMemoryFraction(device);
    account.total = static_cast<double>(inner_.getMemoryInfo(device).second);
    settle(device, account);
    accounts_.emplace(device, account);
    is_open_.at(device).store(true, std::memory_order_release);
  }
}

std::vector<c10::DeviceIndex> Accounts::open_devices() {
  const std::scoped_lock lock(mutex_);
  std::vector<Index> devices;
  devices.reserve(accounts_.size());
  for (const auto& [device, account] : accounts_) {
    devices.push_back(device);
  }
  return devices;
}

void Accounts::change_sides(Side side) noexcept {
  // Torch frees tensors while it holds its own lock, which the holder of ours may be waiting for.
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock) {
    return;
  }
  side_.store(side, std::memory_order_relaxed);
  try {
    for (auto& [device, account] : accounts_) {
      settle(device, account);
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): CUDA is gone after a fork.
  }
}

/// Ends the present turn, and returns the statistics.
TorchStats Accounts::settle(Index device, Account& account) {
  TorchStats now = inner_.getDeviceStats(device);
  inner_.resetPeakStats(device);
  const core::Ledger ledger = checked([&] { return core::ledger(device, true); });

  if (account.fraction < 1 || account.torch_fraction < 1) {
    const size_t allowed =
        account.fraction < 1 ? static_cast<size_t>(account.fraction * account.total) : SIZE_MAX;
    const size_t left =
        checked([&] { return core::split_limit(device, allowed, now.reserved_bytes[0].current); });
    const double torch_fraction = std::min(static_cast<double>(left) / account.total, 1.0);
    if (torch_fraction != account.torch_fraction) {
      inner_.setMemoryFraction(torch_fraction, device);
      account.torch_fraction = torch_fraction;
    }
  }

  add(now, ledger);
  keep_peaks(now, account.past);
  now.num_ooms += account.failures;
  account.past = now;
  return now;
}

TorchStats Accounts::stats(Index device) {
  if (!is_open(device)) {
    return inner_.getDeviceStats(device);
  }
  const std::scoped_lock lock(mutex_);
  return settle(device, accounts_.at(device));
}

void Accounts::reset_peaks(Index device) {
  inner_.resetPeakStats(device);
  if (is_open(device)) {
    const std::scoped_lock lock(mutex_);
    checked([&] { core::ledger(device, true); });
    accounts_.at(device).past = {};
  }
}

void Accounts::reset_history(Index device) {
  inner_.resetAccumulatedStats(device);
  if (is_open(device)) {
    const std::scoped_lock lock(mutex_);
    checked([&] { core::reset_history(device); });
    accounts_.at(device).failures = 0;
  }
}

double Accounts::fraction(Index device) {
  const std::scoped_lock lock(mutex_);
  return is_open(device) ? accounts_.at(device).fraction : inner_.getMemoryFraction(device);
}

void Accounts::set_fraction(Index device, double fraction) {
  const std::scoped_lock lock(mutex_);
  inner_.setMemoryFraction(fraction, device);
  if (is_open(device)) {
    Account& account = accounts_.at(device);
    account.fraction = account.torch_fraction = fraction;
    checked([&] { core::split_limit(device, SIZE_MAX, 0); });
    settle(device, account);
  }
}

void Accounts::count_failure(Index device, int change) {
  const std::scoped_lock lock(mutex_);
  if (is_open(device)) {
    accounts_.at(device).failures += change;
  }
}

bool Accounts::trim(Index device) {
  if (!is_open(device)) {
    return false;
  }
  turn_to(Side::Tms);
  const std::int64_t before = reserved_by_core(device);
  checked([&] { core::trim(device); });
  return reserved_by_core(device) < before;
}

void Accounts::report(Index device, void* data, std::int64_t change) noexcept {
  if (change == 0 || !c10::memoryProfilingEnabled()) {
    return;
  }
  try {
    TorchStats now = inner_.getDeviceStats(device);
    add(now, core::ledger(device, false));
    c10::reportMemoryUsageToProfiler(data, change, now.allocated_bytes[0].current,
                                     now.reserved_bytes[0].current, {c10::kCUDA, device});
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a deleter must not throw.
  }
}

void Accounts::report_failure(Index device, size_t len) {
  const TorchStats now = stats(device);
  c10::reportOutOfMemoryToProfiler(static_cast<std::int64_t>(std::min<size_t>(len, INT64_MAX)),
                                   now.allocated_bytes[0].current, now.reserved_bytes[0].current,
                                   {c10::kCUDA, device});
}

}  // namespace tms::cuda
