#include "cuda/pools.h"

#include <c10/cuda/CUDAGraphsC10Utils.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/util/env.h>

#include <algorithm>

#include "access/observer.h"

namespace tms::cuda {
namespace {

struct Destination {
  std::string tag;
  rust::Box<core::Route> route;
};

struct GraphRegion {
  std::shared_ptr<const Destination> destination;
  /// The pool that the caller asked for, and the pool that the graph got in its place.
  std::optional<std::pair<Pools::Pool, Pools::Pool>> substitution = std::nullopt;
  access::OutputDemand demand = {};
};

thread_local std::vector<GraphRegion> graph_regions;

/// The pool that a caller means by `pool`.
Pools::Pool actual(Pools::Pool pool) {
  const auto substitution =
      graph_regions.empty() ? std::nullopt : graph_regions.back().substitution;
  return substitution && substitution->first == pool ? substitution->second : pool;
}

/// Where the memory of a new graph goes, if it is to be pausable.
std::shared_ptr<const Destination> destination_of_graph(c10::DeviceIndex device) {
  if (!graph_regions.empty()) {
    return graph_regions.back().destination;
  }
  // A program that is launched with TMS_INIT_ENABLE has no way to ask for a pausable graph.
  if (!is_launched_to_capture() || !core::is_routed(device)) {
    return nullptr;
  }
  rust::Box<core::Route> route = core::current_route(device);
  std::string tag(core::tag_of_route(*route));
  return std::make_shared<Destination>(Destination{std::move(tag), std::move(route)});
}

std::string paused_pool(std::string_view tag) {
  return c10::str("tms: cannot capture into the pool of tag \"", tag, "\" while it is paused");
}

/// Stands for the calling thread, for as long as that thread lives.
const std::shared_ptr<const void>& this_thread() {
  thread_local const std::shared_ptr<const void> token = std::make_shared<char>();
  return token;
}

/// Stops the core from waiting for `device` during a capture. If the core cannot open the device,
/// there is nothing to stop.
void close_gate(c10::DeviceIndex device) {
  try {
    core::begin_capture(device);
  } catch (const rust::Error&) {  // NOLINT(bugprone-empty-catch)
  }
}

/// A `MemPool` reuses its segments for whoever asks, and whether or not they are paused.
void require_same_route(const core::Route& bound, c10::DeviceIndex device) {
  const std::string tag(core::tag_of_route(bound));
  TORCH_CHECK(core::is_same_route(bound, *core::current_route(device)),
              "tms: this MemPool took its memory ",
              tag.empty() ? "outside any region" : "in tag \"" + tag + '"',
              ", and cannot serve another region; make a pool for each");
  TORCH_CHECK(tag.empty() || !checked([&] { return core::is_paused(text(tag)); }),
              "tms: cannot allocate from a MemPool of tag \"", tag, "\" while it is paused");
}

}  // namespace

bool is_launched_to_capture() noexcept {
  try {
    return core::launch().captures_all;
  } catch (const rust::Error&) {
    // A pause reports the malformed variable.
    return false;
  }
}

bool is_capturing(cudaStream_t stream) {
  auto status = cudaStreamCaptureStatusNone;
  C10_CUDA_CHECK(cudaStreamIsCapturing(stream, &status));
  return status != cudaStreamCaptureStatusNone;
}

/// Torch calls only these of a pool's allocator, and holds its own lock meanwhile.
class Pools::Segments final : public Forwarding {
 public:
  Segments(CUDAAllocator& inner, Index device, std::shared_ptr<const Destination> destination)
      : Forwarding(inner), device_(device), destination_(std::move(destination)) {}

  [[nodiscard]] const std::string& tag() const { return destination_->tag; }
  [[nodiscard]] bool has_backup() const { return core::has_backup(*destination_->route); }
  [[nodiscard]] bool is_paused() const {
    return checked([&] { return core::is_paused(text(tag())); });
  }

  void* raw_alloc(size_t len) override { return segment(*destination_->route, device_, len); }

  void* raw_alloc_with_stream(size_t len, cudaStream_t /*stream*/) override {
    return raw_alloc(len);
  }

  void raw_delete(void* segment) override { core::free_segment(address(segment)); }

 private:
  Index device_;
  std::shared_ptr<const Destination> destination_;
};

void* Pools::segment(const core::Route& route, Index device, size_t len) {
  try {
    return pointer(checked([&] { return core::allocate_segment(route, device, len); }));
  } catch (const c10::OutOfMemoryError&) {
    return nullptr;
  }
}

/// A graph is refused here or at an allocation, because `capture_begin` does not clean up after an
/// exception.
void Pools::enter_graph_region(std::string_view tag, rust::Box<core::Route> route, Pool pool) {
  const Index device = c10::cuda::current_device();
  TORCH_CHECK(inner_.isEnabled() && c10::utils::check_env("PYTORCH_NO_CUDA_MEMORY_CACHING") != true,
              "tms: a graph cannot be made pausable while torch's CUDA caching is off");
  if (const std::shared_ptr<Segments> segments = segments_of(device, pool)) {
    TORCH_CHECK_VALUE(segments->tag() == tag, "tms: this graph's pool belongs to tag \"",
                      segments->tag(), "\", not \"", tag,
                      "\"; graphs that share a pool share a tag");
    TORCH_CHECK(!segments->is_paused(), paused_pool(tag));
  } else {
    TORCH_CHECK_VALUE(pool == Pool(0, 0) || !exists(device, pool),
                      "tms: this graph's pool already has memory that cannot be paused; use a new "
                      "torch.cuda.graph_pool_handle(), and capture all its graphs with tms.graph");
  }
  graph_regions.push_back(
      {std::make_shared<Destination>(Destination{std::string(tag), std::move(route)})});
}

void Pools::exit_graph_region() {
  TORCH_CHECK(is_in_graph_region(),
              "tms: cannot exit a graph region: this thread has not entered one");
  graph_regions.pop_back();
}

bool Pools::is_in_graph_region() { return !graph_regions.empty(); }

bool Pools::discards(Pool pool) {
  const std::shared_ptr<Segments> segments = segments_of(c10::cuda::current_device(), pool);
  return segments && !segments->has_backup();
}

void Pools::substitute(Pool asked, Pool got) {
  TORCH_CHECK(is_in_graph_region(), "tms: this thread has not entered a graph region");
  graph_regions.back().substitution = {asked, got};
}

void Pools::begin(Index device, Pool asked, std::function<bool(cudaStream_t)> filter) {
  const Pool pool = actual(asked);
  // A graph's filter claims no stream until the capture has begun; a MemPool's claims this one.
  cudaStream_t stream = c10::cuda::getCurrentCUDAStream(device).stream();
  const bool is_capture = is_capturing(stream) || !filter(stream);

  std::shared_ptr<Segments> segments = segments_of(device, pool);
  const auto destination = is_capture && !segments ? destination_of_graph(device) : nullptr;
  const bool creates = destination && !exists(device, pool);
  // A plain graph has passed none of the checks of `enter_graph_region`.
  const bool is_refused = segments && !is_in_graph_region() && segments->is_paused();
  if (creates) {
    segments = std::make_shared<Segments>(inner_, device, destination);
    inner_.createOrIncrefPool(device, pool, segments);
  }
  inner_.beginAllocateToPool(device, pool, filter);
  // The caller may release the pool that it has named. Torch cannot revive a pool that has no
  // users.
  const bool moves_reference =
      pool != asked && exists(device, asked) && inner_.getPoolUseCount(device, asked) > 0;
  if (creates || moves_reference) {
    inner_.releasePool(device, pool);
  }
  if (moves_reference) {
    inner_.createOrIncrefPool(device, asked, nullptr);
  }
  if (is_capture) {
    close_gate(device);
    ++captures_;
  }

  const std::scoped_lock lock(mutex_);
  if (creates) {
    pausable_[{device, pool}] = segments;
  }
  open_.push_back({device, pool, std::move(filter), segments != nullptr,
                   is_capture ? Use::StartingCapture : Use::MemPool, stream, this_thread(),
                   is_refused ? paused_pool(segments->tag()) : ""});
  open_count_ = open_.size();
}

void Pools::end(Index device, Pool asked) {
  const Pool pool = actual(asked);
  inner_.endAllocateToPool(device, pool);
  std::unique_lock lock(mutex_);
  const auto found = std::find_if(open_.rbegin(), open_.rend(), [&](const Open& open) {
    return open.device == device && open.pool == pool;
  });
  // It may have been opened before tms was loaded.
  if (found == open_.rend()) {
    return;
  }
  const bool was_capture = found->use != Use::MemPool;
  open_.erase(std::next(found).base());
  open_count_ = open_.size();
  lock.unlock();
  if (was_capture) {
    core::end_capture(device);
  }
}

const Pools::Open* Pools::claimant(Index device, cudaStream_t stream) const {
  const auto found = std::find_if(open_.rbegin(), open_.rend(), [&](const Open& open) {
    return open.device == device && open.filter(stream);
  });
  return found == open_.rend() ? nullptr : &*found;
}

Claim Pools::claim(c10::cuda::CUDAStream stream) {
  if (!are_any_open()) {
    return Claim::None;
  }
  forget_failed_captures();
  const std::scoped_lock lock(mutex_);
  if (const Open* open = claimant(stream.device_index(), stream.stream())) {
    TORCH_CHECK(open->refusal.empty(), open->refusal);
    if (const auto bound = bound_.find({open->device, open->pool}); bound != bound_.end()) {
      require_same_route(*bound->second, open->device);
    }
    return open->is_pausable ? Claim::PausablePool : Claim::Torch;
  }
  // What a capturing thread allocates on another stream is torch's own state for the graph.
  const auto is_ours = [](const Open& open) {
    return open.use != Use::MemPool && open.thread.lock() == this_thread();
  };
  return std::any_of(open_.begin(), open_.end(), is_ours) ? Claim::Torch : Claim::None;
}

void Pools::forget_failed_captures() {
  const auto is_going_on = [](Open& open) {
    if (open.use == Use::MemPool) {
      return true;
    }
    if (is_capturing(open.stream)) {
      open.use = Use::Capture;
      return true;
    }
    // A capture that has not begun is abandoned if its thread has exited or is the calling thread.
    const std::shared_ptr<const void> thread = open.thread.lock();
    return open.use == Use::StartingCapture && thread && thread != this_thread();
  };
  const std::scoped_lock lock(mutex_);
  for (auto open = open_.begin(); open != open_.end();) {
    if (is_going_on(*open)) {
      ++open;
    } else {
      core::end_capture(open->device);
      open = open_.erase(open);
    }
  }
  open_count_ = open_.size();
}

void* Pools::bound_segment(rust::Box<core::Route> route, Index device, cudaStream_t stream,
                           size_t len) {
  void* data = segment(*route, device, len);
  const std::scoped_lock lock(mutex_);
  if (const Open* open = claimant(device, stream)) {
    bound_.try_emplace({device, open->pool}, std::move(route));
  }
  return data;
}

c10::DataPtr Pools::lasting_workspace(c10::cuda::CUDAStream stream, size_t len) {
  const std::tuple key(stream.device_index(), stream.stream(), len);
  std::unique_lock lock(mutex_);
  void* data = workspaces_[key];
  lock.unlock();
  if (data == nullptr) {
    const c10::cuda::CUDAStreamCaptureModeGuard relaxed(cudaStreamCaptureModeRelaxed);
    const c10::cuda::CUDAStreamGuard aside(c10::cuda::getDefaultCUDAStream(stream.device_index()));
    data = inner_.raw_alloc(len);
    lock.lock();
    workspaces_[key] = data;
  }
  return {data, stream.device()};
}

bool Pools::exists(Index device, Pool pool) {
  try {
    inner_.getPoolUseCount(device, pool);
    return true;
  } catch (const c10::Error&) {
    return false;
  }
}

std::shared_ptr<Pools::Segments> Pools::segments_of(Index device, Pool pool) {
  const std::scoped_lock lock(mutex_);
  for (auto entry = pausable_.begin(); entry != pausable_.end();) {
    entry = entry->second.expired() ? pausable_.erase(entry) : std::next(entry);
  }
  const auto found = pausable_.find({device, pool});
  return found == pausable_.end() ? nullptr : found->second.lock();
}

}  // namespace tms::cuda
