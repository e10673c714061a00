# A CUDA driver, and optionally a runtime, that need no GPU. See machine.h.
cmake_minimum_required(VERSION 3.24)
project(fake_cuda LANGUAGES CXX)

add_library(cuda SHARED driver.cpp kernels.cpp machine.cpp)
target_compile_features(cuda PRIVATE cxx_std_17)
target_compile_options(cuda PRIVATE -O3 -march=native -fno-strict-aliasing -Wall -Wextra
  -Wno-unknown-pragmas -Wno-unused-but-set-variable)
target_link_libraries(cuda PRIVATE ${CMAKE_DL_LIBS})
if(CUDA_HEADERS)
  target_sources(cuda PRIVATE runtime.cpp)
  target_include_directories(cuda SYSTEM PRIVATE ${CUDA_HEADERS})
endif()
# The name by which cudarc and torch ask for the driver.
set_target_properties(cuda PROPERTIES SOVERSION 1)
