#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace tms::core {

/// What the core needs from the framework that it serves. It is called with no lock held, from any
/// thread, and lives as long as the process.
class Host {
 public:
  virtual ~Host() = default;

  /// Empties the framework's own caches on a CUDA device that has run out.
  virtual void reclaim(std::int16_t device) const noexcept = 0;

  /// Brings its accounts up to date, ahead of a change that it has not asked for.
  virtual void settle() const noexcept = 0;

  /// Whether this thread is getting a segment for one of the framework's pools.
  [[nodiscard]] virtual bool is_filling_a_pool() const noexcept = 0;

  /// Suspends this thread's regions whose coroutines are not running, and resumes the others.
  virtual void refresh_regions() const noexcept = 0;
};

/// Hears of switches and shortages, as `Host` in the core says. It lives as long as the process.
class Listener {
 public:
  virtual ~Listener() = default;
  [[nodiscard]] virtual bool rescue(const std::string& tag, std::int16_t device,
                                    std::size_t len) const noexcept = 0;
  virtual void reseal(const std::string& tag) const noexcept = 0;
  virtual void expect_arrivals() const noexcept = 0;
};

}  // namespace tms::core
