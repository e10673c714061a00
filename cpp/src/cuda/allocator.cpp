#include "cuda/allocator.h"

#include <c10/cuda/CUDAFunctions.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/env.h>

#include <algorithm>

#include "access/graphs.h"
#include "access/storages.h"
#include "cuda/hidden.h"
#include "cuda/snapshot.h"
#include "cuda/support.h"
#include "regions/callbacks.h"

namespace tms::cuda {
namespace {

thread_local bool is_in_torch_pool = false;

/// The devices whose peers have been let at the core's memory.
std::array<std::atomic<bool>, C10_COMPILE_TIME_MAX_GPUS> is_shared{};

/// Whether `data` is a block of the core's, rather than torch's block in a segment of the core's.
bool is_ours(const void* data) {
  return core::is_claimed(address(data)) && !core::is_in_segment(address(data));
}

/// Whether NCCL registers each segment that it finds in a snapshot or hears of from a tracker. It
/// must find none of the core's, because it would go on using their old pages after a resume.
bool does_nccl_register_segments() {
  const auto is_on = [](const char* name) {
    const std::string value = c10::utils::get_env(name).value_or("");
    return value.find_first_of("1yYtT") == 0;
  };
  static const bool registers = is_on("TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK") ||
                                is_on("NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK");
  return registers;
}

}  // namespace

Allocator& Allocator::get() {
  static auto* const allocator = new Allocator(*caching::get());
  return *allocator;
}

[[gnu::constructor]] void install() {
  Allocator& allocator = Allocator::get();
  // Torch casts its other allocators to their own types, so those cannot be wrapped.
  if (allocator.name() == "native") {
    core::set_host(allocator);
    caching::allocator.store(&allocator);
    // `torch.accelerator` looks here. The priority of torch's own entry differs between versions.
    for (std::uint8_t priority = 0; c10::GetAllocator(c10::kCUDA) != &allocator; ++priority) {
      c10::SetAllocator(c10::kCUDA, &allocator, priority);
    }
  }
  if (is_launched_to_capture()) {
    expect_allocator();
    access::observe_outputs();
  }
}

c10::DataPtr Allocator::allocate(size_t len) {
  access::throw_if_refused();
  if (len == 0 || !(may_be_in_a_region() || pools_.are_any_open())) {
    return from_torch(len);
  }
  const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
  const Claim claim = pools_.claim(stream);
  const void* caller = __builtin_return_address(0);
  if (claim == Claim::PausablePool && is_workspace(caller)) {
    return pools_.lasting_workspace(stream, len);
  }
  const bool joins = claim == Claim::None && core::is_routed(stream.device_index()) &&
                     !is_workspace(caller) && !is_generator_state(len);
  // Another thread may stop capture_all at any moment, which leaves the core no route.
  void* data = joins ? from_core(len, stream.device_index(), stream.stream()) : nullptr;
  return data != nullptr ? c10::DataPtr(data, data, &release, stream.device()) : from_torch(len);
}

/// Runs `attempt`, which asks torch's allocator, and again if the core or a callback makes room.
template <typename Attempt>
auto Allocator::with_room(size_t len, const Attempt& attempt) {
  const auto ask_torch = [&] {
    accounts_.turn_to(Side::Torch);
    if (!pools_.are_any_open()) {
      return attempt();
    }
    const auto leave = c10::make_scope_exit([] { is_in_torch_pool = false; });
    is_in_torch_pool = true;
    return attempt();
  };
  for (size_t failures = 1;; ++failures) {
    try {
      return ask_torch();
    } catch (const c10::OutOfMemoryError&) {
      const Index device = c10::cuda::current_device();
      if (!accounts_.trim(device) && !core::should_retry(device, len, failures)) {
        announce_out_of_memory(device, len);
        throw;
      }
      accounts_.count_failure(device, -1);
    }
  }
}

bool Allocator::is_filling_a_pool() const noexcept { return is_in_torch_pool; }

void Allocator::refresh_regions() const noexcept { python::refresh_regions_in_allocator(); }

c10::DataPtr Allocator::from_torch(size_t len) {
  c10::DataPtr data = adopted(with_room(len, [&] { return inner_.allocate(len); }));
  // Only a pool's block can lie in a segment of the core's.
  if (pools_.are_any_open() && core::is_claimed(address(data.get()))) {
    access::expect_storage(address(data.get()), len, access::Requester::Torch);
    access::GraphUses::note(data.device(), {address(data.get()), len});
  }
  return data;
}

void* Allocator::from_core(size_t len, Index device, cudaStream_t stream,
                           const core::Route* route) {
  if (!accounts_.is_open(device)) {
    open(device);
  }
  accounts_.turn_to(Side::Tms);
  try {
    const core::Block block = take_block(device, stream, len, route);
    accounts_.report(device, pointer(block.start), count(block.len));
    return pointer(block.start);
  } catch (const c10::OutOfMemoryError&) {
    accounts_.count_failure(device, 1);
    accounts_.report_failure(device, len);
    announce_out_of_memory(device, len);
    throw;
  }
}

void Allocator::open(Index owner) {
  accounts_.open(owner);
  share_with_peers(owner);
}

void Allocator::share_with_peers(Index owner) {
  if (is_shared.at(owner).exchange(true)) {
    return;
  }
  // Torch asks for peer access once for each pair, and may have done so already.
  for (const std::int16_t reader : started_devices()) {
    int can_reach = 0;
    if (reader != owner && cudaDeviceCanAccessPeer(&can_reach, reader, owner) == cudaSuccess &&
        can_reach != 0) {
      checked([&] { core::share(owner, reader); });
    }
  }
}

/// Read late, because torch reads its no-caching variable at the first call.
c10::DeleterFnPtr Allocator::inner_deleter() const {
  static const c10::DeleterFnPtr deleter = inner_.raw_deleter();
  return deleter;
}

/// Graph trees expect every block to have `raw_deleter()`, so torch's blocks get ours too.
c10::DataPtr Allocator::adopted(c10::DataPtr data) const {
  static_cast<void>(data.compare_exchange_deleter(inner_deleter(), &release));
  return data;
}

c10::DeleterFnPtr Allocator::raw_deleter() const {
  const c10::DeleterFnPtr deleter = inner_.raw_deleter();
  return deleter == inner_deleter() ? &release : deleter;
}

void Allocator::release(void* data) {
  Allocator& self = get();
  if (core::is_claimed(address(data))) {
    self.accounts_.turn_to(Side::Tms);
    const core::Freed freed = give_block(data);
    if (!freed.is_in_segment) {
      self.accounts_.report(static_cast<Index>(freed.device), data, -count(freed.len));
      return;
    }
  }
  self.accounts_.turn_to(Side::Torch);
  self.inner_deleter()(data);
}

// Raw memory is scratch space or another library's, and never joins a tag.
void* Allocator::raw_alloc(size_t len) {
  return with_room(len, [&] { return inner_.raw_alloc(len); });
}

void* Allocator::raw_alloc_with_stream(size_t len, cudaStream_t stream) {
  return with_room(len, [&] { return inner_.raw_alloc_with_stream(len, stream); });
}

void Allocator::raw_delete(void* data) {
  if (is_ours(data)) {
    release(data);
  } else {
    accounts_.turn_to(Side::Torch);
    inner_.raw_delete(data);
  }
}

void Allocator::recordStream(const c10::DataPtr& data, c10::cuda::CUDAStream stream) {
  if (is_ours(data.get())) {
    checked([&] {
      core::record_stream(address(data.get()), stream.device_index(), address(stream.stream()));
    });
  } else if (data.get_deleter() == &release) {
    // Torch ignores a pointer that does not have its own deleter.
    c10::DataPtr borrowed(data.get(), data.get_context(), inner_deleter(), data.device());
    const auto give_back = c10::make_scope_exit([&] { borrowed.release_context(); });
    inner_.recordStream(borrowed, stream);
  } else {
    inner_.recordStream(data, stream);
  }
}

void Allocator::beginAllocateToPool(Index device, Pool pool,
                                    std::function<bool(cudaStream_t)> filter) {
  if ((Pools::is_in_graph_region() || core::is_routed(device)) && !accounts_.is_open(device)) {
    open(device);
  }
  pools_.begin(device, pool, std::move(filter));
}

void Allocator::emptyCache(Pool pool) {
  pools_.forget_failed_captures();
  accounts_.turn_to(Side::Torch);
  inner_.emptyCache(pool);
  if (pool == Pool{0, 0}) {
    accounts_.turn_to(Side::Tms);
    checked(core::trim_all);
  }
}

void Allocator::collect_sent() {
  for (const std::string& name : c10::FreeCudaMemoryCallbacksRegistry()->Keys()) {
    c10::FreeCudaMemoryCallbacksRegistry()->Create(name)->Execute();
  }
}

void Allocator::empty_torch_cache() {
  collect_sent();
  if (!pools_.are_any_open()) {
    accounts_.turn_to(Side::Torch);
    inner_.emptyCache({0, 0});
    accounts_.turn_to(Side::Tms);
  }
}

void Allocator::reclaim(std::int16_t /*device*/) const noexcept {
  try {
    get().empty_torch_cache();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the retry will fail instead.
  }
}

void Allocator::settle() const noexcept {
  get().accounts_.turn_to(Side::Tms);
  try {
    get().pools_.forget_failed_captures();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the core's work will fail too.
  }
}

void Allocator::attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) {
  // Torch's allocator would call it for failures that trimming a tag then mends.
  const std::scoped_lock lock(mutex_);
  observers_.push_back(std::move(observer));
}

void Allocator::announce_out_of_memory(Index device, size_t len) {
  std::unique_lock lock(mutex_);
  const std::vector<caching::OutOfMemoryObserver> observers = observers_;
  lock.unlock();
  for (const caching::OutOfMemoryObserver& observer : observers) {
    const auto [free, total] = inner_.getMemoryInfo(device);
    const double allowed = accounts_.fraction(device) * static_cast<double>(total);
    observer(device, len, static_cast<size_t>(allowed), free);
  }
}

caching::SnapshotInfo Allocator::snapshot(Pool pool, bool traces) {
  caching::SnapshotInfo info = inner_.snapshot(pool, traces);
  drop_paused_segments(info.segments);
  if (pool == Pool{0, 0}) {
    for (const Index device : accounts_.open_devices()) {
      add_core_segments(device, info.segments);
    }
  }
  if (does_nccl_register_segments()) {
    auto& all = info.segments;
    const auto is_claimed = [](const auto& segment) { return core::is_claimed(segment.address); };
    all.erase(std::remove_if(all.begin(), all.end(), is_claimed), all.end());
  }
  return info;
}

void Allocator::attachAllocatorTraceTracker(caching::AllocatorTraceTracker tracker) {
  inner_.attachAllocatorTraceTracker([tracker = std::move(tracker)](const auto& entry) {
    if (!(does_nccl_register_segments() && core::is_claimed(entry.addr_))) {
      tracker(entry);
    }
  });
}

void* Allocator::getBaseAllocation(void* data, size_t* len) {
  TORCH_CHECK(!is_ours(data), "tms: a tensor in a tag is not part of a cudaMalloc allocation");
  return inner_.getBaseAllocation(data, len);
}

caching::ShareableHandle Allocator::shareIpcHandle(void* data) {
  if (!core::is_claimed(address(data))) {
    return inner_.shareIpcHandle(data);
  }
  const core::Export block = checked([&] { return core::export_block(address(data)); });
  return {count(block.offset), std::string(block.ticket.begin(), block.ticket.end())};
}

std::shared_ptr<void> Allocator::getIpcDevPtr(std::string handle) {
  if (!core::is_ticket(bytes(handle))) {
    return inner_.getIpcDevPtr(std::move(handle));
  }
  const Index device = c10::cuda::current_device();
  share_with_peers(device);
  const auto block = std::make_shared<rust::Box<core::Import>>(
      checked([&] { return core::import_block(device, bytes(handle)); }));
  return {block, pointer((*block)->start())};
}

void Allocator::enablePeerAccess(Index reader, Index owner) {
  inner_.enablePeerAccess(reader, owner);
  if (reader != owner && (is_shared.at(owner) || core::held_on(owner) > 0)) {
    checked([&] { core::share(owner, reader); });
  }
}

cudaError_t Allocator::memcpyAsync(void* to, int to_device, const void* from, int from_device,
                                   size_t len, cudaStream_t stream, bool p2p) {
  // Without peer access, a plain copy works only between cudaMalloc allocations.
  const auto is_mapped = [](const void* data) {
    return core::is_claimed(address(data)) || core::is_imported(address(data));
  };
  if (to_device != from_device && !p2p && (is_mapped(to) || is_mapped(from))) {
    return cudaMemcpyPeerAsync(to, to_device, from, from_device, len, stream);
  }
  return inner_.memcpyAsync(to, to_device, from, from_device, len, stream, p2p);
}

#ifdef TMS_HAS_annotateMemory
void Allocator::annotateMemory(const void* data, const std::string& metadata) {
  // The core's blocks have no entry in torch's history.
  if (!is_ours(data)) {
    inner_.annotateMemory(data, metadata);
  }
}
#endif

}  // namespace tms::cuda
