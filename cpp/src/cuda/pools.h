#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <string_view>
#include <tuple>
#include <vector>

#include "base/bridge.h"
#include "cuda/forwarding.h"

namespace tms::cuda {

bool is_capturing(cudaStream_t stream);

/// Whether `TMS_INIT_ENABLE` is set.
bool is_launched_to_capture() noexcept;

/// Who, ahead of any region, has a say in an allocation.
enum class Claim : std::uint8_t { None, Torch, PausablePool };

/// Torch's private pools: graph captures and `MemPool`s.
///
/// Torch keeps owning their blocks, and so graph semantics. A pool is made pausable by having it
/// take its segments from the core.
class Pools {
 public:
  using Index = c10::DeviceIndex;
  using Pool = c10::MempoolId_t;

  explicit Pools(CUDAAllocator& inner) : inner_(inner) {}

  void enter_graph_region(std::string_view tag, rust::Box<core::Route> route, Pool pool);
  static void exit_graph_region();
  static bool is_in_graph_region();
  /// Whether `pool` is pausable and has no backup.
  bool discards(Pool pool);
  /// Until this graph region ends, a caller that suspends or continues the pool `asked` means
  /// `got`.
  static void substitute(Pool asked, Pool got);

  void begin(Index device, Pool asked, std::function<bool(cudaStream_t)> filter);
  void end(Index device, Pool asked);

  [[nodiscard]] bool are_any_open() const {
    return open_count_.load(std::memory_order_relaxed) > 0;
  }
  /// How many graph captures have begun.
  [[nodiscard]] std::int64_t captures() const { return captures_; }
  Claim claim(c10::cuda::CUDAStream stream);

  /// Torch does not end a pool whose capture has failed.
  void forget_failed_captures();

  /// A segment for the `MemPool` that claims `stream`, which serves only that route from now on.
  void* bound_segment(rust::Box<core::Route> route, Index device, cudaStream_t stream, size_t len);

  /// A cuBLAS workspace for a pausable capture. Torch hands it to later graphs on the same stream,
  /// so it can lie neither in the pool nor in memory that is ever reused.
  c10::DataPtr lasting_workspace(c10::cuda::CUDAStream stream, size_t len);

 private:
  class Segments;

  /// What a pool is open for.
  enum class Use : std::uint8_t {
    MemPool,
    /// Torch opens a graph's pool before it begins the capture.
    StartingCapture,
    Capture,
  };

  struct Open {
    Index device;
    Pool pool;
    std::function<bool(cudaStream_t)> filter;
    bool is_pausable;
    Use use;
    cudaStream_t stream;
    /// The thread that opened the pool. It expires when that thread ends.
    std::weak_ptr<const void> thread;
    /// Why each allocation fails. It is empty if the pool can be used.
    std::string refusal;
  };

  /// Null if there is no room, as torch expects.
  static void* segment(const core::Route& route, Index device, size_t len);
  const Open* claimant(Index device, cudaStream_t stream) const;
  bool exists(Index device, Pool pool);
  std::shared_ptr<Segments> segments_of(Index device, Pool pool);

  CUDAAllocator& inner_;
  std::atomic<size_t> open_count_{0};
  std::atomic<std::int64_t> captures_{0};
  std::mutex mutex_;
  std::vector<Open> open_;
  std::map<std::pair<Index, Pool>, std::weak_ptr<Segments>> pausable_;
  std::map<std::pair<Index, Pool>, rust::Box<core::Route>> bound_;
  std::map<std::tuple<Index, cudaStream_t, size_t>, void*> workspaces_;
};

}  // namespace tms::cuda
