/// As much of the runtime and of cuBLAS as torch needs to allocate, copy and capture graphs. It is
/// preloaded ahead of the real ones. Torch's own kernels do nothing.

#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <utility>

#include "machine.h"

using fake::Access;
using fake::address;

namespace {

thread_local int current = 0;
thread_local cudaError_t last_error = cudaSuccess;

cudaError_t result(fake::Status status) {
  const auto error = static_cast<cudaError_t>(status);
  last_error = error == cudaSuccess || error == cudaErrorNotReady ? last_error : error;
  return error;
}

template <typename T, typename U>
cudaError_t give(T* out, U value) {
  if (out != nullptr) {
    *out = static_cast<T>(value);
  }
  return cudaSuccess;
}

fake::Stream& of(cudaStream_t stream) { return Access()->stream(stream, current); }
fake::Event& of(cudaEvent_t event) { return *reinterpret_cast<fake::Event*>(event); }
fake::Graph* of(void* graph) { return static_cast<fake::Graph*>(graph); }

/// Runs `call` with the machine locked.
template <typename Call>
cudaError_t locked(const Call& call) {
  const Access machine;
  call();
  return cudaSuccess;
}

cudaStreamCaptureStatus capture_status(const fake::Stream& stream) {
  if (!stream.capture) {
    return cudaStreamCaptureStatusNone;
  }
  return stream.capture->is_valid ? cudaStreamCaptureStatusActive
                                  : cudaStreamCaptureStatusInvalidated;
}

struct Shared {
  pid_t owner;
  int file;
  off_t offset;
  size_t len;
};

int unsupported() { return cudaErrorNotSupported; }

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier, readability-inconsistent-declaration-parameter-name,
// readability-named-parameter)
extern "C" {

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaDriverGetVersion(int* version) { return give(version, CUDART_VERSION); }
cudaError_t cudaGetDeviceCount(int* count) {
  fake::is_driver_started = true;
  return give(count, fake::kDevices);
}
cudaError_t cudaGetDevice(int* device) { return give(device, current); }
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return give(can, 1); }
cudaError_t cudaDeviceEnablePeerAccess(int, unsigned) { return cudaSuccess; }
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) { return give(value, 0); }
cudaError_t cudaDeviceSynchronize() { return result(Access()->synchronize(current)); }

cudaError_t cudaSetDevice(int device) {
  Access()->is_started.at(device) = true;
  return give(&current, device);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int) {
  *properties = {};
  std::memcpy(properties->name, "Fake GPU", sizeof "Fake GPU");
  properties->totalGlobalMem = Access()->capacity;
  properties->major = 9;
  properties->multiProcessorCount = 4;
  properties->warpSize = 32;
  properties->maxThreadsPerBlock = properties->maxThreadsPerMultiProcessor = 1024;
  properties->maxGridSize[0] = properties->maxGridSize[1] = properties->maxGridSize[2] = 65535;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* status) {
  *function = dlsym(RTLD_DEFAULT, name);
  *function = *function != nullptr ? *function : reinterpret_cast<void*>(&unsupported);
  return give(status, cudaDriverEntryPointSuccess);
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  const Access machine;
  *total = machine->capacity;
  return give(free, machine->capacity - machine->used[current]);
}

cudaError_t cudaMalloc(void** data, size_t len) {
  const Access machine;
  machine->is_started[current] = true;
  len = (len + fake::kPage - 1) / fake::kPage * fake::kPage;
  std::uint64_t handle = 0;
  fake::Status status = machine->check_unsafe_call();
  status = status != fake::kOk ? status : machine->create(&handle, len, current);
  *data = status == fake::kOk ? fake::pointer(machine->place(handle, len, current)) : nullptr;
  return result(status);
}

cudaError_t cudaFree(void* data) {
  const Access machine;
  const auto found = machine->reservations.find(address(data));
  if (found == machine->reservations.end()) {
    return result(data == nullptr ? fake::kOk : fake::kInvalidValue);
  }
  const auto [start, len] = *found;
  const fake::Status status = machine->synchronize(current);
  machine->unmap(start, len);
  machine->unreserve(start, len);
  return result(status);
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* data) {
  const Access machine;
  const fake::Memory& memory = *machine->mapping_at(address(data))->memory;
  const Shared shared{getpid(), memory.file, memory.offset, memory.len};
  std::memcpy(handle, &shared, sizeof shared);
  // The runtime cannot share what the driver's virtual memory calls have made.
  return result(memory.handle_types != 0 ? fake::kInvalidValue : fake::kOk);
}

cudaError_t cudaIpcOpenMemHandle(void** data, cudaIpcMemHandle_t handle, unsigned) {
  const Access machine;
  Shared shared{};
  std::memcpy(&shared, &handle, sizeof shared);
  const std::uint64_t memory =
      machine->adopt(fake::reopen(shared.owner, shared.file), shared.offset);
  return give(data, fake::pointer(machine->place(memory, shared.len, current)));
}

cudaError_t cudaIpcCloseMemHandle(void* data) { return cudaFree(data); }

/// Another process cannot make this one's work run, so it runs now.
cudaError_t cudaIpcGetEventHandle(cudaIpcEventHandle_t*, cudaEvent_t event) {
  return cudaEventSynchronize(event);
}

cudaError_t cudaIpcOpenEventHandle(cudaEvent_t* event, cudaIpcEventHandle_t) {
  return cudaEventCreateWithFlags(event, 0);
}

cudaError_t cudaHostAlloc(void** data, size_t len, unsigned) {
  *data = std::malloc(len);
  return result(Access()->pin(address(*data), len));
}

cudaError_t cudaFreeHost(void* data) {
  const fake::Status status = Access()->unpin(address(data));
  std::free(data);
  return result(status);
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* data) {
  const Access machine;
  *attributes = {};
  if (machine->mapping_at(address(data)) != nullptr) {
    attributes->type = cudaMemoryTypeDevice;
  } else if (machine->is_pinned(address(data))) {
    attributes->type = cudaMemoryTypeHost;
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t len, cudaMemcpyKind,
                            cudaStream_t stream) {
  return result(Access()->copy(address(to), address(from), len, of(stream)));
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t len,
                                cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, len, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t len, cudaMemcpyKind kind) {
  const cudaError_t status = cudaMemcpyAsync(to, from, len, kind, nullptr);
  return status != cudaSuccess ? status : cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* start, int byte, size_t len, cudaStream_t stream) {
  return locked([&] { of(stream).push([=] { std::memset(start, byte, len); }); });
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return give(greatest, -5);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return give(stream, static_cast<void*>(&Access()->streams.emplace_back(fake::Stream{current})));
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  const Access lock;
  return result(fake::Machine::finish(of(stream)));
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  const Access machine;
  return of(stream).queue.empty() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  return locked([&] { of(event).hold(of(stream)); });
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return give(event, static_cast<void*>(new fake::Event));
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  return locked([&] { delete &of(event); });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  return locked([&] { of(event).record(of(stream)); });
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  return locked([&] { of(event).wait(); });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  const Access machine;
  return of(event).has_passed() ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return give(mode, std::exchange(fake::capture_mode, *mode));
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  // A test can make a thread slow between opening its pool and beginning its capture.
  if (std::getenv("FAKE_CUDA_SLOW_CAPTURE") != nullptr) {
    sleep(2);
  }
  const Access machine;
  of(stream).capture = std::make_shared<fake::Capture>(fake::Capture{machine->next_id++, mode});
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  const Access machine;
  const std::shared_ptr<fake::Capture> capture = of(stream).capture;
  fake::Clock seen = of(stream).clock;
  fake::Status status = capture->is_valid ? fake::kOk : fake::kCaptureInvalidated;
  for (fake::Stream& joined : machine->streams) {
    if (joined.capture == capture) {
      status = status == fake::kOk && seen[&joined] < joined.clock[&joined] ? fake::kCaptureUnjoined
                                                                            : status;
      joined.capture = nullptr;
      joined.clock.clear();
    }
  }
  capture->has_ended = true;
  fake::Graph captured = std::exchange(capture->graph, {});
  give(graph,
       static_cast<void*>(status == fake::kOk ? new fake::Graph(std::move(captured)) : nullptr));
  return result(status);
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return locked([&] { *status = capture_status(of(stream)); });
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* dependencies) {
  const Access machine;
  fake::Capture* capture = of(stream).capture.get();
  give(id, capture != nullptr ? capture->id : 0);
  give(graph, static_cast<void*>(capture != nullptr ? &capture->graph : nullptr));
  give(dependencies, 0);
  return give(status, capture_status(of(stream)));
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  return give(count, of(graph)->size());
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* exec, cudaGraph_t graph,
                                          unsigned long long) {
  return give(exec, static_cast<void*>(new fake::Graph(*of(graph))));
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t exec, cudaStream_t stream) {
  return locked([&] {
    for (const fake::Work& work : *of(exec)) {
      of(stream).push(work);
    }
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return locked([&] { delete of(graph); });
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t exec) {
  return locked([&] { delete of(exec); });
}

int __cudaPushCallConfiguration() { return 0; }
int __cudaPopCallConfiguration() { return 0; }
int __cudaGetKernel() { return 0; }
int __cudaLaunchKernel() { return 0; }
cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) {
  return cudaSuccess;
}

int cublasCreate_v2(void** handle) { return give(handle, new char); }
int cublasSetStream_v2() { return 0; }
int cublasSetWorkspace_v2() { return 0; }
int cublasSetMathMode() { return 0; }

}  // extern "C"
// NOLINTEND(bugprone-reserved-identifier, readability-inconsistent-declaration-parameter-name,
// readability-named-parameter)
