/// Two pretend GPUs, as strict as real ones and as slow as they are allowed to be.
///
/// Device memory is host memory that faults when it is not mapped. Queued work runs only when
/// something waits for it, so a missing wait shows every time. A call that a graph capture forbids
/// invalidates the capture.
#pragma once

#include <sys/types.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <vector>

namespace fake {

/// The driver and the runtime agree on these numbers.
enum Status : int {  // NOLINT(performance-enum-size): it is a C function's result.
  kOk = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kInvalidContext = 201,
  kNotFound = 500,
  kNotReady = 600,
  kAlreadyRegistered = 712,
  kNotRegistered = 713,
  kNotPermitted = 800,
  kNotSupported = 801,
  kUnsupportedInCapture = 900,
  kCaptureInvalidated = 901,
  kCaptureUnjoined = 904,
  kCaptureIsolation = 905,
};

constexpr int kDevices = 2;

/// Counting the devices starts the real driver too.
inline std::atomic<bool> is_driver_started{false};
constexpr std::size_t kPage = std::size_t{2} << 20;
constexpr int kOnHost = -1;
constexpr int kRelaxed = 2;

using Address = std::uintptr_t;
using Work = std::function<void()>;
using Graph = std::vector<Work>;

struct Capture {
  std::uint64_t id;
  int mode;
  bool is_valid = true;
  bool has_ended = false;
  Graph graph = {};
};

/// For each stream of a capture, how much of its captured work lies before some point.
using Clock = std::map<const void*, std::size_t>;

struct Stream {
  int device = 0;
  std::deque<Work> queue = {};
  std::uint64_t done = 0;
  std::shared_ptr<Capture> capture = nullptr;
  Clock clock = {};

  [[nodiscard]] std::uint64_t end() const { return done + queue.size(); }
  void push(Work work);
  void run_to(std::uint64_t position);
};

struct Event {
  Stream* stream = nullptr;
  std::uint64_t position = 0;
  std::shared_ptr<Capture> capture = nullptr;
  Clock clock = {};

  void record(Stream& on) { *this = {&on, on.end(), on.capture, on.clock}; }
  [[nodiscard]] bool has_passed() const { return stream == nullptr || stream->done >= position; }
  void wait() const;
  void hold(Stream& waiter) const;
  /// A wait may not cross the edge of a capture, except to make its stream join the capture.
  [[nodiscard]] bool can_hold(const Stream& waiter) const;
};

/// A range of a machine's file, which starts out as anything but zeros. When its own process gives
/// it up, it turns to zeros for every other.
struct Memory {
  int device;
  int file;
  off_t offset;
  /// Not known of another process's memory.
  std::size_t len;
  bool is_fresh;
  /// The kinds of handle through which it can be exported, as a mask.
  int handle_types = 0;

  Memory(int device, int file, off_t offset, std::size_t len)
      : device(device), file(file), offset(offset), len(len), is_fresh(len > 0) {}
  Memory(const Memory&) = delete;
  Memory& operator=(const Memory&) = delete;
  ~Memory();
};

struct Mapping {
  std::shared_ptr<Memory> memory;
  std::size_t len = 0;
  std::set<int> readers;
  /// It has come from `cudaMalloc`, so a copy must end within it.
  bool is_allocation = false;
};

struct Machine {
  std::recursive_mutex mutex;
  std::size_t capacity;
  std::array<std::size_t, kDevices> used{};
  std::array<bool, kDevices> is_started{};
  std::array<Stream, kDevices> default_streams{Stream{0}, Stream{1}};
  std::deque<Stream> streams;
  std::map<Address, std::size_t> reservations;
  std::map<Address, Mapping> mappings;
  std::map<Address, std::size_t> pinned;
  std::map<std::uint64_t, std::shared_ptr<Memory>> handles;
  std::uint64_t next_id = 1;
  int file;
  std::size_t file_end = 0;

  Machine();

  Status reserve(Address* start, std::size_t len, std::size_t alignment);
  Status unreserve(Address start, std::size_t len);
  Status create(std::uint64_t* handle, std::size_t len, int device);
  /// Takes a descriptor of another machine's file, and returns a handle.
  std::uint64_t adopt(int descriptor, off_t offset);
  /// Maps all of a handle for `device`, as `cudaMalloc` would, and releases it.
  Address place(std::uint64_t handle, std::size_t len, int device);
  Status map(Address start, std::size_t len, std::uint64_t handle);
  Status grant(Address start, std::size_t len, int reader);
  Status unmap(Address start, std::size_t len);
  Status pin(Address start, std::size_t len);
  Status unpin(Address start);
  [[nodiscard]] const Mapping* mapping_at(Address address) const;
  [[nodiscard]] bool is_pinned(Address address) const;

  Stream& stream(void* handle, int device);
  Status copy(Address to, Address from, std::size_t len, Stream& stream) const;
  Status synchronize(int device);
  static Status finish(Stream& stream);

  /// Fails, and spoils the capture, if there is one that forbids this thread an unsafe call.
  Status check_unsafe_call();
};

/// Locks the machine for one expression.
class Access {
 public:
  Access();
  Machine* operator->() const { return &machine_; }

 private:
  Machine& machine_;
  std::scoped_lock<std::recursive_mutex> lock_;
};

extern thread_local int capture_mode;

template <typename T = void>
T* pointer(Address address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
}

inline Address address(const void* pointer) { return reinterpret_cast<Address>(pointer); }

/// Opens anew the file that process `owner` has as `descriptor`.
int reopen(pid_t owner, int descriptor);

struct Grid {
  unsigned blocks;
  unsigned threads;
};

/// Binds the arguments of one of tms's kernels. Null if there is no such kernel.
using Kernel = Work (*)(Grid grid, void** arguments);
Kernel find_kernel(const char* name);

}  // namespace fake
