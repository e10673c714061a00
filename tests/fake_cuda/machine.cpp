#include "machine.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <string>
#include <utility>

namespace fake {
namespace {

constexpr int kReserved = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

/// Faults on small pages would take a third of the tests' time. A fuller card is mostly ballast
/// that nothing touches, and it stays sparse.
constexpr std::size_t kMostInHugePages = std::size_t{256} << 20;
/// `MADV_COLLAPSE`, which old headers lack and old kernels refuse.
constexpr int kCollapse = 25;

template <typename Map, typename Len>
auto entry_at(const Map& map, Address address, Len len) -> const typename Map::value_type* {
  const auto after = map.upper_bound(address);
  const auto* last = after == map.begin() ? nullptr : &*std::prev(after);
  return last != nullptr && address - last->first < len(last->second) ? last : nullptr;
}

std::size_t same(std::size_t len) { return len; }

Machine& machine() {
  static auto* const instance = new Machine;
  return *instance;
}

}  // namespace

thread_local int capture_mode = 0;

Access::Access() : machine_(machine()), lock_(machine_.mutex) {}

Memory::~Memory() {
  if (len == 0) {
    close(file);
    return;
  }
  fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, offset, static_cast<off_t>(len));
  if (device != kOnHost) {
    machine().used[device] -= len;
  }
}

int reopen(pid_t owner, int descriptor) {
  const std::string path = "/proc/" + std::to_string(owner) + "/fd/" + std::to_string(descriptor);
  return open(path.c_str(), O_RDWR | O_CLOEXEC);
}

void Stream::push(Work work) {
  if (capture) {
    capture->graph.push_back(std::move(work));
    ++clock[this];
  } else {
    queue.push_back(std::move(work));
  }
}

void Stream::run_to(std::uint64_t position) {
  while (done < position) {
    const Work work = std::move(queue.front());
    queue.pop_front();
    ++done;
    work();
  }
}

void Event::wait() const {
  if (stream != nullptr) {
    stream->run_to(position);
  }
}

void Event::hold(Stream& waiter) const {
  if (capture) {
    waiter.capture = capture;
    for (const auto& [other, count] : clock) {
      waiter.clock[other] = std::max(waiter.clock[other], count);
    }
  } else if (!waiter.capture) {
    waiter.push([event = *this] { event.wait(); });
  }
}

bool Event::can_hold(const Stream& waiter) const {
  return waiter.capture ? capture == waiter.capture : !(capture && capture->has_ended);
}

Machine::Machine() : capacity(std::size_t{8} << 30), file(memfd_create("fake-cuda", MFD_CLOEXEC)) {
  // Sparse, and long enough never to reuse an offset.
  if (ftruncate(file, off_t{1} << 60) != 0) {
    capacity = 0;
  }
}

Status Machine::reserve(Address* start, std::size_t len, std::size_t alignment) {
  alignment = std::max(alignment, kPage);
  void* whole = mmap(nullptr, len + alignment, PROT_NONE, kReserved, -1, 0);
  if (whole == MAP_FAILED) {
    return kOutOfMemory;
  }
  // The highest place is next to the last reservation, as the driver's would be.
  *start = (address(whole) + alignment) / alignment * alignment;
  const std::size_t before = *start - address(whole);
  munmap(whole, before);
  munmap(pointer(*start + len), alignment - before);
  reservations[*start] = len;
  return kOk;
}

Status Machine::unreserve(Address start, std::size_t len) {
  const auto found = reservations.find(start);
  const bool is_in_use = mappings.lower_bound(start) != mappings.lower_bound(start + len);
  if (found == reservations.end() || found->second != len || is_in_use) {
    return kInvalidValue;
  }
  reservations.erase(found);
  munmap(pointer(start), len);
  return kOk;
}

Status Machine::create(std::uint64_t* handle, std::size_t len, int device) {
  if (len == 0 || len % kPage != 0) {
    return kInvalidValue;
  }
  if (device != kOnHost && len > capacity - used[device]) {
    return kOutOfMemory;
  }
  if (device != kOnHost) {
    used[device] += len;
  }
  *handle = next_id++;
  handles[*handle] = std::make_shared<Memory>(device, file, file_end, len);
  file_end += len;
  return kOk;
}

std::uint64_t Machine::adopt(int descriptor, off_t offset) {
  handles[next_id] = std::make_shared<Memory>(kOnHost, descriptor, offset, 0);
  return next_id++;
}

Address Machine::place(std::uint64_t handle, std::size_t len, int device) {
  Address start = 0;
  reserve(&start, len, 0);
  map(start, len, handle);
  grant(start, len, device);
  mappings[start].is_allocation = true;
  handles.erase(handle);
  return start;
}

Status Machine::map(Address start, std::size_t len, std::uint64_t handle) {
  const auto memory = handles.find(handle);
  const auto* reservation = entry_at(reservations, start, same);
  const bool is_taken = mapping_at(start) != nullptr ||
                        mappings.lower_bound(start) != mappings.lower_bound(start + len);
  if (memory == handles.end() || (memory->second->len != len && memory->second->len != 0) ||
      reservation == nullptr || start + len > reservation->first + reservation->second ||
      start % kPage != 0 || is_taken) {
    return kInvalidValue;
  }
  const int access = PROT_READ | PROT_WRITE;
  if (mmap(pointer(start), len, access, MAP_SHARED | MAP_FIXED, memory->second->file,
           memory->second->offset) == MAP_FAILED) {
    return kOutOfMemory;
  }
  if (std::exchange(memory->second->is_fresh, false)) {
    for (Address page = start; page < start + len; page += kPage) {
      std::memset(pointer(page), 0xCD, 4096);
    }
    if (used[0] + used[1] <= kMostInHugePages) {
      madvise(pointer(start), len, kCollapse);
    }
  }
  mprotect(pointer(start), len, PROT_NONE);
  mappings[start] = {memory->second, len, {}};
  return kOk;
}

Status Machine::grant(Address start, std::size_t len, int reader) {
  for (Address next = start; next < start + len;) {
    const auto mapping = mappings.find(next);
    if (mapping == mappings.end()) {
      return kInvalidValue;
    }
    mapping->second.readers.insert(reader);
    next += mapping->second.len;
  }
  mprotect(pointer(start), len, PROT_READ | PROT_WRITE);
  return kOk;
}

Status Machine::unmap(Address start, std::size_t len) {
  for (Address next = start; next < start + len;) {
    const auto mapping = mappings.find(next);
    if (mapping == mappings.end() || next + mapping->second.len > start + len) {
      return kInvalidValue;
    }
    next += mapping->second.len;
    mappings.erase(mapping);
  }
  const void* hole = mmap(pointer(start), len, PROT_NONE, kReserved | MAP_FIXED, -1, 0);
  return hole == MAP_FAILED ? kOutOfMemory : kOk;
}

Status Machine::pin(Address start, std::size_t len) {
  if (is_pinned(start) || pinned.lower_bound(start) != pinned.lower_bound(start + len)) {
    return kAlreadyRegistered;
  }
  pinned[start] = len;
  return kOk;
}

Status Machine::unpin(Address start) { return pinned.erase(start) == 1 ? kOk : kNotRegistered; }

const Mapping* Machine::mapping_at(Address address) const {
  const auto* entry =
      entry_at(mappings, address, [](const Mapping& mapping) { return mapping.len; });
  return entry != nullptr ? &entry->second : nullptr;
}

bool Machine::is_pinned(Address address) const {
  return entry_at(pinned, address, same) != nullptr;
}

Stream& Machine::stream(void* handle, int device) {
  // 1 and 2 are other names for the default stream.
  return address(handle) <= 2 ? default_streams[device] : *static_cast<Stream*>(handle);
}

Status Machine::copy(Address to, Address from, std::size_t len, Stream& stream) const {
  const auto overruns = [&](Address at) {
    const Mapping* mapping = mapping_at(at);
    const auto* range = entry_at(pinned, at, same);
    return mapping != nullptr ? mapping->is_allocation && mapping_at(at + len - 1) != mapping
                              : range != nullptr && at + len > range->first + range->second;
  };
  if (len > 0 && (overruns(to) || overruns(from))) {
    return kInvalidValue;
  }
  const auto is_pageable = [&](Address at) { return mapping_at(at) == nullptr && !is_pinned(at); };
  if (is_pageable(to)) {
    if (const Status status = finish(stream); status != kOk) {
      return status;
    }
    std::memcpy(pointer(to), pointer(from), len);
  } else if (is_pageable(from)) {
    const std::vector<char> staged(pointer<char>(from), pointer<char>(from + len));
    stream.push([=] { std::memcpy(pointer(to), staged.data(), len); });
  } else {
    stream.push([=] { std::memcpy(pointer(to), pointer(from), len); });
  }
  return kOk;
}

Status Machine::finish(Stream& stream) {
  if (stream.capture) {
    stream.capture->is_valid = false;
    return kUnsupportedInCapture;
  }
  stream.run_to(stream.end());
  return kOk;
}

Status Machine::synchronize(int device) {
  Status status = finish(default_streams[device]);
  for (Stream& stream : streams) {
    if (stream.device == device && finish(stream) != kOk) {
      status = kUnsupportedInCapture;
    }
  }
  return status;
}

Status Machine::check_unsafe_call() {
  for (const Stream& stream : streams) {
    if (stream.capture && stream.capture->mode != kRelaxed && capture_mode != kRelaxed) {
      stream.capture->is_valid = false;
      return kUnsupportedInCapture;
    }
  }
  return kOk;
}

}  // namespace fake
