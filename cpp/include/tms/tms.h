/// tms: give tensor memory back, and take it again at the same addresses.
///
/// Every function may be called from any thread. Failures are thrown as `c10::OutOfMemoryError`,
/// `c10::ValueError` for a bad argument, or `c10::Error`. An op on a paused tensor throws, and an
/// op on a tensor that is being resumed waits for it.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Device.h>
#include <c10/core/Stream.h>
#include <c10/util/ArrayRef.h>

#include <chrono>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#define TMS_API __attribute__((visibility("default")))

namespace tms {

/// What a pause does with a tensor's contents.
enum class Backup : std::uint8_t {
  None,    ///< Discards them.
  Host,    ///< Keeps them in host RAM.
  Disk,    ///< Keeps them in a private file.
  Mapped,  ///< Keeps them in host RAM at the tensor's own address, where they stay usable.
  Auto,    ///< Keeps them in host RAM for a GPU while the host has room, and otherwise in a file.
};

/// Whether a backup outlives a resume, so that the next pause copies only what changed. If you
/// do not choose, it does so while the host has ample room.
enum class Retain : bool { No, Yes };

/// One tag, several, or none.
class Tags {
 public:
  Tags() = default;
  Tags(const char* tag) : names_{tag} {}
  Tags(std::string tag) : names_{std::move(tag)} {}
  Tags(std::string_view tag) : names_{std::string(tag)} {}
  Tags(std::vector<std::string> tags) : names_(std::move(tags)) {}
  Tags(std::initializer_list<std::string> tags) : names_(tags) {}

  [[nodiscard]] const std::vector<std::string>& names() const { return names_; }

 private:
  std::vector<std::string> names_;
};

/// Tensors by name, such as a module's parameters and buffers.
using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

/// What a pause, a resume or a swap did.
struct Report {
  std::int64_t bytes = 0;         ///< Live bytes that were paused or resumed.
  std::int64_t bytes_copied = 0;  ///< Bytes that went to or came from backups.
  double seconds = 0;
};

struct Stats {
  std::int64_t live_bytes = 0;      ///< In tensors that exist, resident or paused.
  std::int64_t resident_bytes = 0;  ///< Physical memory on the tensors' device, in use or not.
  std::int64_t paused_bytes = 0;    ///< The part of `live_bytes` that is paused.
  std::int64_t host_bytes = 0;      ///< Host RAM that backups hold.
  std::int64_t disk_bytes = 0;      ///< Disk space that backups hold.
  std::int64_t peak_live_bytes = 0;
  std::int64_t peak_resident_bytes = 0;
  std::int64_t efficiency_percent = 0;  ///< How much of `resident_bytes` is in tensors.
  std::int64_t pauses = 0;  ///< If this has changed, contents with no backup were discarded.
  std::int64_t allocations = 0;
  std::int64_t frees = 0;
  std::int64_t stitches = 0;  ///< Made, rather than used again.
  std::int64_t stitch_microseconds = 0;
  std::int64_t stream_waits = 0;      ///< Times that a stream waited to take another's idle memory.
  std::int64_t driver_calls = 0;      ///< Memory calls made by allocating and freeing.
  std::int64_t checkpoint_bytes = 0;  ///< The part of `live_bytes` whose backup is a checkpoint.
};

/// Who holds a CUDA device's memory.
struct DeviceStats {
  std::int64_t total_bytes = 0;
  std::int64_t free_bytes = 0;
  std::int64_t tms_bytes = 0;
  std::int64_t torch_bytes = 0;  ///< Torch's own allocator.
  std::int64_t other_bytes = 0;  ///< Contexts, libraries and other processes.
};

/// The base of the objects that hold for a scope, on the thread that made them.
class Scoped {
 public:
  Scoped(const Scoped&) = delete;
  Scoped& operator=(const Scoped&) = delete;

 protected:
  Scoped() = default;
  ~Scoped() = default;
};

// Choosing a tag.

/// This thread's new tensors on `device` join `tag`. With no device: on every CUDA device if there
/// is one, else on the CPU. The innermost region that covers a device wins.
///
/// Omitting `backup` gives the backup that the tag has had, which for a new tag is `Backup::Auto`.
class TMS_API Region : Scoped {
 public:
  explicit Region(std::string_view tag = "default", std::optional<Backup> backup = std::nullopt,
                  std::optional<Retain> retain = std::nullopt,
                  std::optional<c10::Device> device = std::nullopt);
  ~Region();
};

/// The ids of the regions that this thread is in, innermost last, for `join_regions`.
TMS_API std::vector<std::int64_t> current_regions();

/// Puts this thread in another thread's regions, each until that thread leaves it. Call it at the
/// start of a thread that loads tensors for the thread that started it.
TMS_API void join_regions(c10::ArrayRef<std::int64_t> ids);

/// From now on, every thread that is in no region is in this one.
TMS_API void capture_all(std::string_view tag = "default",
                         std::optional<Backup> backup = std::nullopt,
                         std::optional<Retain> retain = std::nullopt,
                         std::optional<c10::Device> device = std::nullopt);

/// Ends `capture_all`. Tensors stay in their tag.
TMS_API void stop_capture();

/// This thread's new tensors join no tag.
class TMS_API Outside : Scoped {
 public:
  Outside();
  ~Outside();
};

/// The memory of the CUDA graphs that this thread begins to capture joins `tag`. Pass the `pool`
/// that `capture_begin` will get, if any.
class TMS_API GraphRegion : Scoped {
 public:
  explicit GraphRegion(std::string_view tag = "cuda_graph",
                       std::optional<Backup> backup = std::nullopt, c10::MempoolId_t pool = {0, 0},
                       std::optional<Retain> retain = std::nullopt);
  ~GraphRegion();
};

/// Moves existing tensors into `tag`. Their addresses change, this once; views stay views. A
/// storage stays in the tag when it is resized.
///
/// Omitting `backup` never takes a backup away. Tensors that are in `tag` already stay as they are.
/// The others get the tag's backup, or else keep their own, or else get `Backup::Auto`.
TMS_API void adopt(c10::ArrayRef<at::Tensor> tensors, std::string_view tag,
                   std::optional<Backup> backup = std::nullopt,
                   std::optional<Retain> retain = std::nullopt);
TMS_API void adopt(c10::ArrayRef<at::Tensor> tensors, std::string_view tag, Backup backup,
                   Retain retain);

/// Has pauses back these up in host RAM although their region discards.
TMS_API void keep(c10::ArrayRef<at::Tensor> tensors);

/// Forgets a tag that has no tensors, and gives back all that it holds.
TMS_API void remove(std::string_view tag);

// Switching.

/// Waits for queued work, backs `tags` up and gives their memory back. No tags means all.
TMS_API Report pause(const Tags& tags = {});

/// Pauses at least `bytes` of `tags` and leaves the rest in place. It takes from the first tag on,
/// and within a tag it takes what is used last. `resume` brings back what it took.
TMS_API Report pause_at_least(std::int64_t bytes, const Tags& tags = {});

/// Maps `tags` at their old addresses and restores their contents. No tags means all.
TMS_API Report resume(const Tags& tags = {});

/// Both at once, handing the memory of the one side to the other.
TMS_API Report swap(const Tags& pause, const Tags& resume);

/// A resume or a swap that may not have finished. Destroying the handle does not stop it.
class TMS_API Pending {
 public:
  [[nodiscard]] bool done() const;

  /// Waits until the data is usable, and throws what `resume` would have.
  Report wait() const;  // NOLINT(modernize-use-nodiscard): the waiting is the point.

  /// Holds later work on `stream` until the data is usable. The caller waits only until the copies
  /// are queued, which for a retained host backup takes as long as the mapping.
  void wait(c10::Stream stream) const;

  /// The same for `tensors` alone, whose copies go ahead of the others. The stream is by default
  /// the current stream of each tensor's device. For a CPU tensor the caller waits.
  void wait_for(c10::ArrayRef<at::Tensor> tensors,
                std::optional<c10::Stream> stream = std::nullopt) const;

 private:
  friend struct Internals;
  struct State;
  std::shared_ptr<const State> state_;
};

/// Starts a resume and returns at once. Later switches of these tags come after it.
TMS_API Pending resume_async(const Tags& tags = {});

/// The same for a swap.
TMS_API Pending swap_async(const Tags& pause, const Tags& resume);

/// Joins the resumes of `tags` that are under way, and starts one for any tag that is paused.
TMS_API Pending wake(const Tags& tags);

/// Says that `tensors` are used in this order. Resumes restore them in that order.
TMS_API void set_order(c10::ArrayRef<at::Tensor> tensors);

/// Leases and wakes `tags`, so that this thread can compute with them while they arrive. A tag that
/// a `Residency` manages first waits for its room. Later resumes restore the tensors in the order
/// in which they were used. When the scope ends, the current streams wait for all the rest.
class TMS_API Overlap : Scoped {
 public:
  explicit Overlap(const Tags& tags);
  ~Overlap();
};

/// Gives back the memory that no tensor uses, in every tag and on every device.
TMS_API void empty_cache();

// Letting tms decide what is resident.

using Seconds = std::chrono::duration<double>;

/// Thrown by `Residency::use`, and by `Lease::wait` if a process with room that it needs is hung.
class TMS_API TimeoutError : public c10::Error {
  using Error::Error;
};

/// Thrown by a pause of a tag that is leased. Nothing is paused.
class TMS_API LeasedError : public c10::Error {
  using Error::Error;
};

/// Keeps tags resident until you call `release` or destroy the last copy of the lease. A lease may
/// move to another thread.
class TMS_API Lease {
 public:
  /// For a lease from `Residency::request`: whether the tag became usable within `timeout`. It
  /// throws what the resume would have.
  [[nodiscard]] bool wait(Seconds timeout = Seconds::max()) const;

  /// GPU work that is queued already still finishes before any pause.
  void release() const;

 private:
  friend struct Internals;
  struct State;
  std::shared_ptr<const State> state_;
};

struct ResidencyOptions {
  /// By default every CUDA device if there is one, each with the whole budget, else the CPU.
  std::optional<c10::Device> device = std::nullopt;
  /// A tag that has had no lease for this long is paused.
  std::optional<Seconds> idle_timeout = std::nullopt;
  /// Beyond this much RAM, the coldest backups move to disk.
  std::optional<std::int64_t> host_budget_bytes = std::nullopt;
  /// A request evicts only as much as it needs, rather than whole tags.
  bool partial = false;
  /// All of this user's processes that give this name share the budget, and evict each other's idle
  /// tags. The residency then has one device, by default the current GPU if there is one.
  std::optional<std::string> shared = std::nullopt;
};

struct ResidencyStats {
  std::int64_t resident_bytes = 0;  ///< Of its tags, on the fullest device.
  std::int64_t leases = 0;
  std::int64_t waiting = 0;
  std::int64_t hits = 0;    ///< Requests whose tag was ready.
  std::int64_t misses = 0;  ///< Requests that had to wait.
  std::int64_t resumes = 0;
  std::int64_t evictions = 0;
  std::int64_t spills = 0;  ///< Times that a tag's backups left RAM.
};

/// Whether a tag that has no backup may be evicted, and so lose its contents.
enum class MayDiscard : bool { No, Yes };

/// When a request is granted.
enum class Readiness : std::uint8_t {
  Resident,  ///< When all the data is usable.
  Arriving,  ///< When the resume has begun. Each op then waits for the tensors that it is given.
};

/// Keeps the tags that are in use resident, and the least recently used paused, within a budget.
/// Once it has been told of a tag, use that tag's tensors only under a lease.
class TMS_API Residency {
 public:
  explicit Residency(std::int64_t budget_bytes, const ResidencyOptions& options = {});
  Residency(std::int64_t budget_bytes, c10::Device device)
      : Residency(budget_bytes, ResidencyOptions{device}) {}

  /// Waits until `tag` is resident. A tag that can never fit is a `c10::OutOfMemoryError` at once.
  [[nodiscard]] Lease use(std::string_view tag, Seconds timeout = Seconds::max()) const;

  /// Joins the queue for `tag`, and returns at once.
  [[nodiscard]] Lease request(std::string_view tag) const;

  /// Resumes `tag` once no one is waiting, if evicting idle tags makes room for it.
  void prefetch(std::string_view tag) const;

  /// The same three calls for several tags, which become resident all together or not at all.
  [[nodiscard]] Lease use_all(const Tags& tags, Seconds timeout = Seconds::max(),
                              Readiness readiness = Readiness::Resident) const;
  [[nodiscard]] Lease request_all(const Tags& tags,
                                  Readiness readiness = Readiness::Resident) const;
  void prefetch_all(const Tags& tags) const;

  /// Manages `tag`, as the calls above do.
  void add(std::string_view tag, MayDiscard may_discard = MayDiscard::No) const;

  /// Stops managing `tag`, which stays as it is. Its leases stay good, and waits for it fail.
  void remove(std::string_view tag) const;

  [[nodiscard]] ResidencyStats stats() const;

  /// Fails all waits, as the end of the last copy does. Tags stay as they are, and leases good.
  void close() const;

 private:
  friend struct Internals;
  struct State;
  std::shared_ptr<const State> state_;
};

// Checkpoints.

struct LoadOptions {
  /// By default the current GPU if there is one, and otherwise the CPU.
  std::optional<c10::Device> device = std::nullopt;
  /// Reads only the headers, and leaves the tag paused. Otherwise the load resumes the tag.
  bool paused = false;
};

/// Loads safetensors into `tag`, from a file, the index of a sharded checkpoint or a folder. The
/// files are the tensors' backup: a pause copies only what has changed since, and never writes to
/// them.
TMS_API NamedTensors load(std::string_view path, std::string_view tag,
                          const LoadOptions& options = {});

/// Whether a file is in tms's lossless packed format, which only `load` reads.
enum class Packed : bool { No, Yes };

/// Writes resident or paused tensors as one safetensors file, which appears whole or not at all.
TMS_API void save(const NamedTensors& tensors, std::string_view path, Packed packed = Packed::No);

// Running weights in less memory than they take.

struct OffloadOptions {
  /// By default the tag that all the tensors are in, or else a new one.
  std::optional<std::string> tag = std::nullopt;
  /// By default the tensors' GPU, or else the current GPU if there is one, or else the CPU.
  std::optional<c10::Device> device = std::nullopt;
  /// `Auto`, `Host` or `Disk`. By default the weights stream from host RAM to a GPU, and from disk
  /// to the CPU.
  std::optional<Backup> backup = std::nullopt;
  /// Tensors that join the tag and count against the budget, but stay resident, so that writes are
  /// fast.
  std::vector<at::Tensor> writable = {};
};

struct OffloadStats {
  std::int64_t budget_bytes = 0;
  std::int64_t device_bytes = 0;    ///< The part of the budget that is in use.
  std::int64_t resident_bytes = 0;  ///< Weights that are on the device as they are.
  std::int64_t packed_bytes = 0;    ///< Weights that are on the device packed, at their full size.
  std::int64_t streamed_bytes = 0;  ///< Weights that come from the backup, at their full size.
  std::int64_t ordinary_bytes = 0;  ///< Memory for the small and the writable tensors.
  std::int64_t ring_bytes = 0;
  std::int64_t staging_bytes = 0;
  std::int64_t loads = 0;         ///< Times that a weight was brought into the ring.
  std::int64_t misses = 0;        ///< The loads that began only when an op wanted their weight.
  std::int64_t bytes_copied = 0;  ///< Bytes that have come from the backup.
  std::int64_t cache_bytes = 0;   ///< Memory that keeps recently used experts and embeddings.
  std::int64_t row_hits = 0;      ///< Experts and pieces of embeddings that were on the device.
  std::int64_t row_misses = 0;    ///< Those that came from the backup.
};

/// Controls an offload. The offload lasts until you call `remove` or destroy its weights.
class TMS_API Offload {
 public:
  [[nodiscard]] const std::string& tag() const;
  [[nodiscard]] OffloadStats stats() const;

  /// Changes the budget. If it throws, the old budget holds.
  void resize(std::optional<std::int64_t> budget_bytes) const;

  /// Makes the weights ordinary tensors of the tag. If it throws, they stay offloaded.
  void remove() const;

 private:
  friend struct Internals;
  struct State;
  std::shared_ptr<const State> state_;
};

/// Runs `weights`, which are given in about the order of their use, in `budget_bytes` of the
/// device. Any op can read or write them, and gives the same result as before. Asking for a
/// weight's `data_ptr` outside an op throws.
///
/// With no budget it takes the memory that is free, and gives way when the process runs out.
TMS_API Offload offload(c10::ArrayRef<at::Tensor> weights,
                        std::optional<std::int64_t> budget_bytes = std::nullopt,
                        const OffloadOptions& options = {});

// Looking.

/// Every tag that has been named in a region, in order.
TMS_API std::vector<std::string> tags();
TMS_API bool is_paused(std::string_view tag);
TMS_API Stats stats(std::string_view tag);
/// Of all tms's memory.
TMS_API Stats stats();
/// No tags means all, and the overall peaks too.
TMS_API void reset_peak_stats(const Tags& tags = {});
TMS_API DeviceStats device_stats(c10::Device device = c10::kCUDA);
TMS_API std::optional<std::string> tag_of(const at::Tensor& tensor);

/// A paused tensor's contents, copied from its backup into an ordinary CPU tensor.
TMS_API at::Tensor read_backup(const at::Tensor& tensor);

/// The same, into `out` on any device. On a GPU the copy is queued on the current stream.
TMS_API void read_backup(const at::Tensor& tensor, const at::Tensor& out);

/// Copies each tensor of `source`, resident or paused, into the tensor of the same name in
/// `target`, converting dtypes and strides. If any name, shape or state does not match, it lists
/// them in a `c10::ValueError` and writes nothing.
TMS_API void copy_state(const NamedTensors& source, const NamedTensors& target);

/// Which tags hold some tensors. Tied tensors count once, under their first name.
struct Coverage {
  using Bytes = std::vector<std::pair<std::string, std::int64_t>>;
  Bytes tags;       ///< By tag.
  Bytes untagged;   ///< By name, the tensors that no pause frees.
  Bytes discarded;  ///< By name, the tensors whose contents a pause discards.
};

TMS_API Coverage coverage(const NamedTensors& tensors);

/// While one exists, at a pause or at its resume, discarded bytes come back as 0xFF.
class TMS_API Guard : Scoped {
 public:
  Guard();
  ~Guard();
};

struct LogEntry {
  int level;    ///< As in Python: 10 for debug, 20 for info, 30 for a warning.
  double time;  ///< In seconds since the epoch.
  std::string message;
};

/// What tms has logged since the last call, up to the newest 1,024 entries.
TMS_API std::vector<LogEntry> take_log();

/// Writes every allocation, free, pause and resume to a file, for `tms report`.
TMS_API void start_trace(std::string_view path);
TMS_API void stop_trace();

// Limits and callbacks.

/// An allocation that would take the tag's live bytes over `bytes` runs out of memory.
TMS_API void set_limit(std::string_view tag, std::optional<std::int64_t> bytes);

/// A callback is registered until the last copy of this is gone. It runs on the thread that caused
/// it, with none of tms's locks held. What it throws is logged; what it causes is not reported to
/// it.
using Subscription = std::shared_ptr<void>;

/// What there was no room for.
struct Shortage {
  std::string tag;  ///< Empty for memory in no tag.
  c10::Device device;
  std::size_t bytes;
};

/// Called when an allocation or a resume has run out although all caches were emptied. It may free
/// or pause something, and return true for another attempt, up to 64 in all.
[[nodiscard]] TMS_API Subscription on_out_of_memory(std::function<bool(const Shortage&)> callback);

struct MemoryEvent {
  enum class Kind : std::uint8_t { Allocate, Free };
  Kind kind;
  std::string tag;
  c10::Device device;
  void* address;
  std::size_t bytes;
};

/// Called after each block is allocated or freed.
[[nodiscard]] TMS_API Subscription observe(std::function<void(const MemoryEvent&)> observer);

// Host memory.

/// Keeps a CPU tensor's memory alive and page-locked. Resizing moves the tensor out of it.
class TMS_API Pin {
 public:
  /// Waits for copies in flight and gives this hold up, as the destructor does.
  void unpin();

 private:
  friend TMS_API Pin pin(const at::Tensor& tensor);
  class Hold;
  std::shared_ptr<Hold> hold_;
};

/// Page-locks the storage of a CPU tensor where it is.
[[nodiscard]] TMS_API Pin pin(const at::Tensor& tensor);

// Settings. Each overrides its environment variable.

/// Where new disk backups go: `TMS_DISK_BACKUP_DIR`. Empty restores the default.
TMS_API void set_disk_backup_dir(std::string_view directory);

/// "auto", "on" or "off": `TMS_PACKING`.
TMS_API void set_packing(std::string_view packing);

}  // namespace tms
