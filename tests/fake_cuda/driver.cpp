/// The driver's entry points, declared here so that no CUDA header is needed.

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <utility>

#include "machine.h"

namespace fake {
namespace {

struct Location {
  int type;
  int id;
};

struct Properties {
  int type;
  int handle_types;
  Location location;
  void* windows_data;
  unsigned char compression;
  unsigned char is_for_rdma;
};

struct Grant {
  Location location;
  int flags;
};

using UserObject = std::shared_ptr<void>;

constexpr int kLocationDevice = 1;
constexpr int kDescriptor = 1;
constexpr int kFabric = 8;

/// A context is its device's number plus one.
thread_local std::vector<Address> contexts;

int current() { return static_cast<int>(contexts.back()) - 1; }

Stream& stream_of(void* handle) { return Access()->stream(handle, current()); }

template <typename T>
Status give(T* out, T value) {
  *out = value;
  return kOk;
}

/// Runs `call` with the machine locked, if the thread has a context.
template <typename Call>
Status in_context(const Call& call) {
  const Access machine;
  return contexts.empty() ? kInvalidContext : call(machine);
}

template <typename Call>
Status unsafe_in_capture(const Call& call) {
  const Access machine;
  const Status status = machine->check_unsafe_call();
  return status != kOk ? status : call(machine);
}

/// Such a GPU takes the host's memory, and reports none as free while the page cache has it all.
bool is_integrated() { return std::getenv("FAKE_CUDA_INTEGRATED") != nullptr; }

/// WSL2's driver has its own addresses for host memory, and offers RDMA that it cannot give.
bool is_wsl() { return std::getenv("FAKE_CUDA_WSL") != nullptr; }

int setting(const char* name, int otherwise) {
  const char* value = std::getenv(name);
  return value != nullptr ? std::stoi(value) : otherwise;
}

int capability() { return setting("FAKE_CUDA_CAPABILITY", 9); }
int driver_version() { return setting("FAKE_CUDA_DRIVER", 13000); }

/// The answer to a request for fabric handles. It is `kNotPermitted` without an IMEX channel.
Status fabric() { return static_cast<Status>(setting("FAKE_CUDA_FABRIC", kNotSupported)); }

}  // namespace

extern "C" {

Status cuInit(unsigned /*flags*/) {
  fake::is_driver_started = true;
  return kOk;
}
int fakeIsDriverStarted() { return fake::is_driver_started ? 1 : 0; }

Status cuGetErrorString(Status /*status*/, const char** text) { return give(text, "a fake error"); }
Status cuDriverGetVersion(int* version) { return give(version, driver_version()); }
Status cuDeviceGetCount(int* count) { return give(count, kDevices); }
Status cuDeviceGet(int* device, int index) { return give(device, index); }

/// A digit in `CUDA_VISIBLE_DEVICES` changes only which card a device claims to be.
Status cuDeviceGetUuid_v2(std::array<char, 16>* uuid, int device) {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  const std::string cards = visible != nullptr ? visible : "0,1";
  uuid->fill(cards.at(2 * static_cast<std::size_t>(device)));
  return kOk;
}

Status cuDeviceGetAttribute(int* value, int attribute, int /*device*/) {
  constexpr int kIntegrated = 18;
  constexpr int kHostPointers = 91;
  constexpr int kVirtualMemory = 102;
  constexpr int kDescriptors = 103;
  constexpr int kRdma = 110;
  if (constexpr int kCapability = 75; attribute == kCapability) {
    return give(value, capability());
  }
  if (constexpr int kFabricHandles = 128; attribute == kFabricHandles) {
    return driver_version() < 12030 ? kInvalidValue
                                    : give(value, fabric() != kNotSupported ? 1 : 0);
  }
  std::set<int> supported{is_wsl() ? kRdma : kHostPointers, kVirtualMemory, kDescriptors};
  if (is_integrated()) {
    supported.insert(kIntegrated);
  }
  return give(value, static_cast<int>(supported.count(attribute)));
}

Status cuDevicePrimaryCtxRetain(Address* context, int device) {
  Access()->is_started.at(device) = true;
  return give<Address>(context, device + 1);
}

Status cuDevicePrimaryCtxGetState(int device, unsigned* flags, int* is_active) {
  *flags = 0;
  return give(is_active, Access()->is_started.at(device) ? 1 : 0);
}

Status cuCtxPushCurrent_v2(Address context) {
  contexts.push_back(context);
  return kOk;
}

Status cuCtxPopCurrent_v2(Address* context) {
  *context = contexts.back();
  contexts.pop_back();
  return kOk;
}

Status cuCtxGetCurrent(Address* context) { return give<Address>(context, 1); }
Status cuCtxGetDevice(int* device) { return give(device, 0); }
Status cuCtxSetCurrent(Address context) { return context == 1 ? kOk : kNotSupported; }

Status cuCtxSynchronize() {
  return in_context([](const Access& machine) { return machine->synchronize(current()); });
}

Status cuThreadExchangeStreamCaptureMode(int* mode) {
  std::swap(*mode, capture_mode);
  return kOk;
}

Status cuMemGetInfo_v2(std::size_t* free, std::size_t* total) {
  return in_context([&](const Access& machine) {
    *total = machine->capacity;
    return give(free, is_integrated() ? 0 : machine->capacity - machine->used[current()]);
  });
}

Status cuMemGetAddressRange_v2(Address* start, std::size_t* len, Address address) {
  const Access machine;
  if (machine->mapping_at(address) == nullptr) {
    return kNotFound;
  }
  const auto& [first, mapping] = *std::prev(machine->mappings.upper_bound(address));
  *start = first;
  return give(len, mapping.len);
}

Status cuMemGetAllocationGranularity(std::size_t* size, const void* /*properties*/, int /*kind*/) {
  return give(size, kPage);
}

Status cuMemAddressReserve(Address* start, std::size_t len, std::size_t alignment, Address /*hint*/,
                           std::uint64_t /*flags*/) {
  return Access()->reserve(start, len, alignment);
}

Status cuMemAddressFree(Address start, std::size_t len) { return Access()->unreserve(start, len); }

Status cuMemCreate(std::uint64_t* handle, std::size_t len, const Properties* properties,
                   std::uint64_t /*flags*/) {
  if (is_wsl() && properties->is_for_rdma != 0) {
    return kInvalidValue;
  }
  if ((properties->handle_types & kFabric) != 0 && fabric() != kOk) {
    return fabric();
  }
  const Location location = properties->location;
  const int device = location.type == kLocationDevice ? location.id : kOnHost;
  return unsafe_in_capture([&](const Access& machine) {
    const Status status = machine->create(handle, len, device);
    if (status == kOk) {
      machine->handles[*handle]->handle_types = properties->handle_types;
    }
    return status;
  });
}

Status cuMemRetainAllocationHandle(std::uint64_t* handle, Address address) {
  const Access machine;
  const Mapping* mapping = machine->mapping_at(address);
  if (mapping == nullptr) {
    return kInvalidValue;
  }
  machine->handles[machine->next_id] = mapping->memory;
  return give(handle, machine->next_id++);
}

/// Only the kinds of handle are filled in.
Status cuMemGetAllocationPropertiesFromHandle(Properties* properties, std::uint64_t handle) {
  return give(&properties->handle_types, Access()->handles.at(handle)->handle_types);
}

/// The descriptor's position says where in the file the memory is.
Status cuMemExportToShareableHandle(int* descriptor, std::uint64_t handle, int type,
                                    std::uint64_t /*flags*/) {
  const Access machine;
  const std::shared_ptr<Memory>& memory = machine->handles.at(handle);
  if (type != kDescriptor || (memory->handle_types & kDescriptor) == 0) {
    return kInvalidValue;
  }
  *descriptor = reopen(getpid(), memory->file);
  return lseek(*descriptor, memory->offset, SEEK_SET) < 0 ? kInvalidValue : kOk;
}

Status cuMemImportFromShareableHandle(std::uint64_t* handle, Address descriptor, int type) {
  const int file = static_cast<int>(descriptor);
  const off_t offset = lseek(file, 0, SEEK_CUR);
  return type != kDescriptor || offset < 0 ? kInvalidValue
                                           : give(handle, Access()->adopt(dup(file), offset));
}

Status cuMemRelease(std::uint64_t handle) {
  return Access()->handles.erase(handle) == 1 ? kOk : kInvalidValue;
}

Status cuMemMap(Address start, std::size_t len, std::size_t offset, std::uint64_t handle,
                std::uint64_t /*flags*/) {
  return offset == 0 ? Access()->map(start, len, handle) : kInvalidValue;
}

Status cuMemUnmap(Address start, std::size_t len) { return Access()->unmap(start, len); }

Status cuMemSetAccess(Address start, std::size_t len, const Grant* grants, std::size_t count) {
  Status status = kOk;
  for (std::size_t index = 0; index < count && status == kOk; ++index) {
    status = Access()->grant(start, len, grants[index].location.id);
  }
  return status;
}

Status cuMemHostRegister_v2(Address start, std::size_t len, unsigned /*flags*/) {
  return unsafe_in_capture([&](const Access& machine) { return machine->pin(start, len); });
}

Status cuMemHostUnregister(Address start) {
  return in_context([&](const Access& machine) {
    const Status status = machine->synchronize(current());
    return status != kOk ? status : machine->unpin(start);
  });
}

Status cuStreamCreateWithPriority(Stream** stream, unsigned /*flags*/, int /*priority*/) {
  return in_context([&](const Access& machine) {
    return give(stream, &machine->streams.emplace_back(Stream{current()}));
  });
}

Status cuStreamDestroy_v2(Stream* stream) {
  const Access lock;
  return Machine::finish(*stream);
}

Status cuStreamSynchronize(void* stream) {
  return in_context([&](const Access& /*machine*/) { return Machine::finish(stream_of(stream)); });
}

Status cuStreamWaitEvent(void* stream, const Event* event, unsigned /*flags*/) {
  return in_context([&](const Access& /*machine*/) {
    Stream& waiter = stream_of(stream);
    return event->can_hold(waiter) ? (event->hold(waiter), kOk) : kCaptureIsolation;
  });
}

Status cuStreamGetCaptureInfo_v2(void* stream, int* status, std::uint64_t* id, Graph** graph,
                                 void* /*dependencies*/, std::size_t* /*count*/) {
  return in_context([&](const Access& /*machine*/) {
    Capture* capture = stream_of(stream).capture.get();
    if (capture == nullptr) {
      return give(status, 0);
    }
    *id = capture->id;
    *graph = &capture->graph;
    return give(status, capture->is_valid ? 1 : 2);
  });
}

Status cuUserObjectCreate(UserObject** object, void* data, void (*destroy)(void*),
                          unsigned /*count*/, unsigned /*flags*/) {
  return give(object, new UserObject(data, destroy));
}

/// The object lives in a node that does nothing, which the graph's instances copy.
Status cuGraphRetainUserObject(Graph* graph, const UserObject* object, unsigned /*count*/,
                               unsigned /*flags*/) {
  const Access lock;
  graph->emplace_back([held = *object] {});
  return kOk;
}

Status cuUserObjectRelease(const UserObject* object, unsigned /*count*/) {
  delete object;
  return kOk;
}

Status cuEventCreate(Event** event, unsigned /*flags*/) { return give(event, new Event); }

Status cuEventDestroy_v2(const Event* event) {
  delete event;
  return kOk;
}

Status cuEventRecord(Event* event, void* stream) {
  return in_context(
      [&](const Access& /*machine*/) { return event->record(stream_of(stream)), kOk; });
}

Status cuEventQuery(const Event* event) {
  return unsafe_in_capture(
      [&](const Access& /*machine*/) { return event->has_passed() ? kOk : kNotReady; });
}

Status cuEventSynchronize(const Event* event) {
  return unsafe_in_capture([&](const Access& /*machine*/) { return event->wait(), kOk; });
}

Status cuMemcpyAsync(Address to, Address from, std::size_t len, void* stream) {
  return in_context(
      [&](const Access& machine) { return machine->copy(to, from, len, stream_of(stream)); });
}

Status cuMemsetD8Async(Address start, unsigned char byte, std::size_t len, void* stream) {
  return in_context([&](const Access& /*machine*/) {
    return stream_of(stream).push([=] { std::memset(pointer(start), byte, len); }), kOk;
  });
}

Status cuModuleLoadDataEx(Address* module, const char* image, unsigned count, const int* options,
                          void** /*values*/) {
  constexpr int kSplitCompile = 34;
  const auto is_known = [](int option) {
    return option < kSplitCompile || (option == kSplitCompile && driver_version() >= 13000);
  };
  if (!std::all_of(options, options + count, is_known)) {
    return kInvalidValue;
  }
  const bool compiles = capability() >= 7 && driver_version() >= 12010;
  return compiles && std::strstr(image, ".entry tms_survey") != nullptr ? give<Address>(module, 1)
                                                                        : kNotFound;
}

Status cuModuleGetFunction(Kernel* kernel, Address /*module*/, const char* name) {
  *kernel = find_kernel(name);
  return *kernel != nullptr ? kOk : kNotFound;
}

Status cuLaunchKernel(Kernel kernel, unsigned blocks, unsigned /*y*/, unsigned /*z*/,
                      unsigned threads, unsigned /*y*/, unsigned /*z*/, unsigned /*shared*/,
                      void* stream, void** arguments, void** /*extra*/) {
  return blocks == 0 ? kInvalidValue : in_context([&](const Access& /*machine*/) {
    return stream_of(stream).push(kernel({blocks, threads}, arguments)), kOk;
  });
}

/// Not CUDA's: whether a kernel on `device` could read `address`.
bool fakeCanReach(int device, Address address) {
  const Access machine;
  const Mapping* mapping = machine->mapping_at(address);
  return mapping != nullptr && mapping->readers.count(device) == 1;
}

}  // extern "C"

}  // namespace fake
