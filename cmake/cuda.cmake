# The CUDA half of libtms. It needs CUDA's headers, and neither its compiler nor its libraries.

set(site "${TMS_TORCH_ROOT}/..")
set(toolkits "${CUDAToolkit_ROOT}" "$ENV{CUDA_HOME}" /usr/local/cuda)
file(GLOB wheels "${site}/nvidia/cu1?" "${site}/nvidia/cuda_runtime" "${site}/nvidia/cuda_nvcc")
find_path(runtime_headers cuda_runtime_api.h NO_CACHE
  HINTS ${wheels} ${toolkits} PATH_SUFFIXES include)
# The runtime's wheel lacks crt/. Triton, which torch depends on, has a copy.
find_path(crt_headers crt/host_defines.h NO_CACHE
  HINTS ${wheels} "${site}/triton/backends/nvidia" ${toolkits} PATH_SUFFIXES include)
if(NOT runtime_headers OR NOT crt_headers)
  message(FATAL_ERROR "tms cannot find CUDA's headers. Run `pip install nvidia-cuda-runtime "
    "nvidia-cuda-crt`, or set CUDAToolkit_ROOT, or pass -DTMS_CUDA=OFF.")
endif()

add_library(tms_cuda OBJECT
  cpp/src/cuda/accounts.cpp
  cpp/src/cuda/allocator.cpp
  cpp/src/cuda/hidden.cpp
  cpp/src/cuda/pools.cpp
  cpp/src/cuda/raw.cpp
  cpp/src/cuda/snapshot.cpp
  cpp/src/cuda/support.cpp)
target_include_directories(tms_cuda SYSTEM PRIVATE "${runtime_headers}" "${crt_headers}")

set(declarations "")
foreach(header IN ITEMS core/Allocator core/CachingDeviceAllocator cuda/CUDACachingAllocator)
  file(READ "${TMS_TORCH_ROOT}/include/c10/${header}.h" text)
  string(APPEND declarations "${text}")
endforeach()
foreach(name IN ITEMS
    allocateWithAddress allocation_stream_info annotateMemory attachOomRejectionObserver
    getContextForPointer isCaptureContext markCaptureBegin reserved_bytes_by_private_pools
    restoreExpandableSegment supportsUserMetadata)
  if(declarations MATCHES " ${name}[(;]")
    target_compile_definitions(tms_cuda PRIVATE TMS_HAS_${name})
  endif()
endforeach()
