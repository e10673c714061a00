# A project that was written against release 0.1.0.
cmake_minimum_required(VERSION 3.24)
project(contract LANGUAGES C CXX)

find_package(tms 0.1 REQUIRED)
foreach(variable IN ITEMS TMS_CUDA TMS_PREFIX TMS_TORCH_ROOT TMS_TORCH_VERSION)
  if(NOT DEFINED ${variable})
    message(FATAL_ERROR "find_package(tms) no longer sets ${variable}.")
  endif()
endforeach()
set(shim "${TMS_PREFIX}/lib/libtms_preload.so")

add_executable(cxx_user cxx_user.cpp)
target_link_libraries(cxx_user PRIVATE tms::tms tms::torch "${shim}")

add_executable(c_user c_user.c)
target_link_libraries(c_user PRIVATE tms::tms "${shim}")
target_compile_options(c_user PRIVATE -Werror=incompatible-pointer-types)
