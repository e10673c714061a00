# Finds LibTorch, for tms's build and for its users, and defines the target tms::torch.
#
# find_package(Torch) needs a CUDA toolkit as soon as torch has CUDA. So Torch's own target is used
# only if the project has it already; otherwise the libraries are linked by path.
#
# Sets TMS_TORCH_ROOT, which may also be given, TMS_TORCH_VERSION (major.minor), TMS_TORCH_HAS_CUDA,
# and TMS_TORCH_FLAVOUR, which names the builds of tms that fit this torch, as in torch-2.11-cuda.

function(_tms_locate_torch)
  if(TORCH_INSTALL_PREFIX)
    set(root "${TORCH_INSTALL_PREFIX}")
  else()
    find_path(config TorchConfig.cmake NO_CACHE
      HINTS "${Torch_DIR}" PATH_SUFFIXES Torch share/cmake/Torch)
    if(config)
      get_filename_component(root "${config}/../../.." ABSOLUTE)
    elseif(EXISTS "${TMS_PREFIX}/../torch/lib/libc10.so")
      get_filename_component(root "${TMS_PREFIX}/../torch" ABSOLUTE)
    else()
      find_package(Python QUIET COMPONENTS Interpreter)
      # An isolated build of pip's has a torch of its own, which -E hides. The user's torch comes first.
      set(searches -B)
      if("$ENV{PYTHONPATH}" MATCHES "pip-build-env")
        list(PREPEND searches -E)
      endif()
      foreach(flag IN LISTS searches)
        if(NOT root)
          execute_process(
            COMMAND "${Python_EXECUTABLE}" ${flag} -c
              "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
            OUTPUT_VARIABLE root OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
        endif()
      endforeach()
    endif()
  endif()
  set(TMS_TORCH_ROOT "${root}" PARENT_SCOPE)
endfunction()

if(NOT TMS_TORCH_ROOT)
  _tms_locate_torch()
endif()
if(NOT EXISTS "${TMS_TORCH_ROOT}/lib/libc10.so")
  message(FATAL_ERROR "tms cannot find torch. Install it first and pass --no-build-isolation to "
    "pip, or add LibTorch to CMAKE_PREFIX_PATH, or set TMS_TORCH_ROOT.")
endif()

file(STRINGS "${TMS_TORCH_ROOT}/share/cmake/Torch/TorchConfigVersion.cmake" TMS_TORCH_VERSION
  REGEX "set\\(PACKAGE_VERSION \"")
string(REGEX MATCH "[0-9]+\\.[0-9]+" TMS_TORCH_VERSION "${TMS_TORCH_VERSION}")

if(EXISTS "${TMS_TORCH_ROOT}/lib/libc10_cuda.so")
  set(TMS_TORCH_HAS_CUDA ON)
  set(TMS_TORCH_FLAVOUR torch-${TMS_TORCH_VERSION}-cuda)
else()
  set(TMS_TORCH_HAS_CUDA OFF)
  set(TMS_TORCH_FLAVOUR torch-${TMS_TORCH_VERSION}-cpu)
endif()

if(NOT TARGET tms::torch)
  add_library(tms::torch INTERFACE IMPORTED)
  if(TMS_TORCH_VERSION VERSION_GREATER 2.11)
    target_compile_features(tms::torch INTERFACE cxx_std_20)
  else()
    target_compile_features(tms::torch INTERFACE cxx_std_17)
  endif()
  if(TARGET torch)
    target_link_libraries(tms::torch INTERFACE torch)
  else()
    target_include_directories(tms::torch INTERFACE
      "${TMS_TORCH_ROOT}/include" "${TMS_TORCH_ROOT}/include/torch/csrc/api/include")
    foreach(_tms_name IN ITEMS torch torch_cpu torch_cuda c10 c10_cuda)
      if(EXISTS "${TMS_TORCH_ROOT}/lib/lib${_tms_name}.so")
        target_link_libraries(tms::torch INTERFACE "${TMS_TORCH_ROOT}/lib/lib${_tms_name}.so")
      endif()
    endforeach()
    # torch finds CUDA's libraries by its own run path.
    target_link_options(tms::torch INTERFACE LINKER:--allow-shlib-undefined)
  endif()
endif()
