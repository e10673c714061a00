cmake_minimum_required(VERSION 3.24)
project(tms VERSION 0.2.0 LANGUAGES CXX)

include(CMakePackageConfigHelpers)
include(cmake/tmsTorch.cmake)
if(TMS_TORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "tms needs torch 2.11 or newer, and ${TMS_TORCH_ROOT} is ${TMS_TORCH_VERSION}.")
endif()
if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

include(CMakeDependentOption)
cmake_dependent_option(TMS_CUDA "Support CUDA tensors" ON TMS_TORCH_HAS_CUDA OFF)
option(TMS_SIDE_BY_SIDE "Install libtms in a folder named for its torch, beside other builds" OFF)

set(subfolder "")
set(is_for_cuda_torch ${TMS_TORCH_HAS_CUDA})
set(run_path "$ORIGIN;$ORIGIN/../../torch/lib")
if(TMS_SIDE_BY_SIDE)
  # A build without CUDA fits a torch without CUDA, whichever kind it was compiled against.
  set(subfolder /${TMS_TORCH_FLAVOUR})
  if(NOT TMS_CUDA)
    set(subfolder /torch-${TMS_TORCH_VERSION}-cpu)
    set(is_for_cuda_torch OFF)
  endif()
  set(run_path "$ORIGIN/..;$ORIGIN/../../../torch/lib")
endif()

include(cmake/core.cmake)
include(cmake/preload.cmake)

# Most of the time for a file goes into torch's headers, so several files are compiled as one.
option(TMS_UNITY "Compile libtms as a unity build" ON)
function(compile_as_libtms target)
  target_include_directories(${target} PRIVATE cpp/include cpp/src)
  target_link_libraries(${target} PUBLIC tms::torch PRIVATE tms_core)
  target_compile_options(${target} PRIVATE -Wall -Wextra -fno-plt)
  # Torch is built with this, and without it `RecordFunction` has another layout.
  target_compile_definitions(${target} PRIVATE NDEBUG)
  set_target_properties(${target} PROPERTIES
    POSITION_INDEPENDENT_CODE ON
    CXX_VISIBILITY_PRESET hidden
    VISIBILITY_INLINES_HIDDEN ON
    CXX_SCAN_FOR_MODULES OFF
    UNITY_BUILD ${TMS_UNITY}
    UNITY_BUILD_BATCH_SIZE 19)
endfunction()

file(GLOB sources CONFIGURE_DEPENDS cpp/src/*/*.cpp)
list(FILTER sources EXCLUDE REGEX "/cuda/[^/]*$")
add_library(tms SHARED ${sources})
add_library(tms::tms ALIAS tms)
compile_as_libtms(tms)
if(TMS_CUDA)
  include(cmake/cuda.cmake)
else()
  add_library(tms_cuda OBJECT cpp/src/cuda/absent.cpp)
endif()
compile_as_libtms(tms_cuda)
target_sources(tms PRIVATE $<TARGET_OBJECTS:tms_cuda>)
target_include_directories(tms
  INTERFACE "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/cpp/include>" "$<INSTALL_INTERFACE:include>")
target_link_libraries(tms PRIVATE ${CMAKE_DL_LIBS})
target_link_options(tms
  # Tensors point at its deleters for as long as the process lives.
  PRIVATE LINKER:-z,nodelete LINKER:--as-needed
  # A host that only loads TorchScript names no symbol of tms's, or of torch's CUDA kernels.
  INTERFACE LINKER:--no-as-needed)
set_target_properties(tms PROPERTIES INSTALL_RPATH "${run_path}")

install(TARGETS tms EXPORT tmsTargets LIBRARY DESTINATION lib${subfolder})
install(TARGETS tms_core EXPORT tmsTargets LIBRARY DESTINATION lib)
install(TARGETS tms_preload LIBRARY DESTINATION lib)
install(DIRECTORY cpp/include/ DESTINATION include)
install(EXPORT tmsTargets NAMESPACE tms:: DESTINATION lib/cmake/tms${subfolder})
configure_package_config_file(cmake/tmsConfig.cmake.in tmsConfig.cmake
  INSTALL_DESTINATION lib/cmake/tms)
write_basic_package_version_file(tmsConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/tmsTorch.cmake
  "${PROJECT_BINARY_DIR}/tmsConfig.cmake" "${PROJECT_BINARY_DIR}/tmsConfigVersion.cmake"
  DESTINATION lib/cmake/tms)

# What the Python package and the preload shim check before they load the library.
file(CONFIGURE OUTPUT build.json
  CONTENT [[{"torch": "@TMS_TORCH_VERSION@", "cuda": "@is_for_cuda_torch@"}
]])
install(FILES "${PROJECT_BINARY_DIR}/build.json" DESTINATION lib${subfolder})
