# The C++ examples, which know tms only as an installed package.
cmake_minimum_required(VERSION 3.24)
project(tms_examples LANGUAGES CXX)

find_package(tms REQUIRED)

add_executable(aoti aoti/main.cpp)
target_link_libraries(aoti PRIVATE tms::tms)

find_package(nlohmann_json QUIET)
find_package(httplib QUIET)
if(NOT httplib_FOUND)
  # Debian's has no CMake package, and its header depends on the flags that it was built with.
  find_package(PkgConfig QUIET)
  if(PkgConfig_FOUND)
    pkg_check_modules(httplib QUIET IMPORTED_TARGET cpp-httplib)
  endif()
  if(httplib_FOUND)
    add_library(httplib::httplib ALIAS PkgConfig::httplib)
  endif()
endif()
if(httplib_FOUND AND nlohmann_json_FOUND)
  add_executable(server server/main.cpp server/models.cpp server/package.cpp server/routes.cpp
    server/tensors.cpp server/torchscript.cpp)
  target_link_libraries(server PRIVATE tms::tms httplib::httplib nlohmann_json::nlohmann_json)
else()
  message(WARNING "The server needs cpp-httplib and nlohmann_json. Install libcpp-httplib-dev, "
    "nlohmann-json3-dev and pkg-config from Debian, or cpp-httplib, nlohmann_json and zstd from conda-forge.")
endif()
