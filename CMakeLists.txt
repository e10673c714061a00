cmake_minimum_required(VERSION 3.24)
project(tms VERSION 0.1.0 LANGUAGES CXX)

include(CMakePackageConfigHelpers)
include(cmake/tmsTorch.cmake)
if(TMS_TORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "tms needs torch 2.11 or newer, and ${TMS_TORCH_ROOT} is ${TMS_TORCH_VERSION}.")
endif()
if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

if(EXISTS "${TMS_TORCH_ROOT}/lib/libc10_cuda.so")
  set(torch_has_cuda ON)
else()
  set(torch_has_cuda OFF)
endif()
option(TMS_CUDA "Support CUDA tensors" ${torch_has_cuda})

include(cmake/core.cmake)
include(cmake/preload.cmake)

add_library(tms SHARED
  cpp/src/adopt.cpp
  cpp/src/c_api.cpp
  cpp/src/callbacks.cpp
  cpp/src/checkpoint/load.cpp
  cpp/src/checkpoint/save.cpp
  cpp/src/copy.cpp
  cpp/src/cpu_allocator.cpp
  cpp/src/dispatch.cpp
  cpp/src/guard.cpp
  cpp/src/inspection.cpp
  cpp/src/offload/begin.cpp
  cpp/src/offload/handle.cpp
  cpp/src/offload/lending.cpp
  cpp/src/offload/weight.cpp
  cpp/src/ops/checkpoint.cpp
  cpp/src/ops/control.cpp
  cpp/src/ops/inspection.cpp
  cpp/src/ops/offload.cpp
  cpp/src/ops/package.cpp
  cpp/src/ops/residency.cpp
  cpp/src/overlap.cpp
  cpp/src/pin.cpp
  cpp/src/python.cpp
  cpp/src/regions.cpp
  cpp/src/residency.cpp
  cpp/src/state.cpp
  cpp/src/switching.cpp
  cpp/src/tag_allocator.cpp)
add_library(tms::tms ALIAS tms)
if(TMS_CUDA AND torch_has_cuda)
  include(cmake/cuda.cmake)
else()
  set(TMS_CUDA OFF)
  target_sources(tms PRIVATE cpp/src/cuda/absent.cpp)
endif()
target_include_directories(tms
  PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/cpp/include>" "$<INSTALL_INTERFACE:include>"
  PRIVATE cpp/src)
target_link_libraries(tms PUBLIC tms::torch PRIVATE tms_core ${CMAKE_DL_LIBS})
target_compile_options(tms PRIVATE -Wall -Wextra -fno-plt)
target_link_options(tms
  # Tensors point at its deleters for as long as the process lives.
  PRIVATE LINKER:-z,nodelete
  # A host that only loads TorchScript names no symbol of tms's, or of torch's CUDA kernels.
  INTERFACE LINKER:--no-as-needed)
set_target_properties(tms PROPERTIES
  CXX_VISIBILITY_PRESET hidden
  VISIBILITY_INLINES_HIDDEN ON
  CXX_SCAN_FOR_MODULES OFF
  INSTALL_RPATH "$ORIGIN;$ORIGIN/../../torch/lib")

install(TARGETS tms tms_core EXPORT tmsTargets LIBRARY DESTINATION lib)
install(TARGETS tms_preload LIBRARY DESTINATION lib)
install(DIRECTORY cpp/include/ DESTINATION include)
install(EXPORT tmsTargets NAMESPACE tms:: DESTINATION lib/cmake/tms)
configure_package_config_file(cmake/tmsConfig.cmake.in tmsConfig.cmake
  INSTALL_DESTINATION lib/cmake/tms)
write_basic_package_version_file(tmsConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/tmsTorch.cmake
  "${PROJECT_BINARY_DIR}/tmsConfig.cmake" "${PROJECT_BINARY_DIR}/tmsConfigVersion.cmake"
  DESTINATION lib/cmake/tms)

# What the Python package and the preload shim check before they load the library.
file(CONFIGURE OUTPUT build.json CONTENT [[{"torch": "@TMS_TORCH_VERSION@", "cuda": "@torch_has_cuda@"}
]])
install(FILES "${PROJECT_BINARY_DIR}/build.json" DESTINATION lib)
