# tms_core: the Rust core as a shared library of its own, free of torch.

find_program(CARGO cargo HINTS "$ENV{HOME}/.cargo/bin")
if(NOT CARGO)
  message(FATAL_ERROR "tms needs Rust to build: see https://rustup.rs")
endif()

set(cargo_dir "${PROJECT_BINARY_DIR}/cargo")
if(DEFINED ENV{CARGO_TARGET_DIR})
  get_filename_component(cargo_dir "$ENV{CARGO_TARGET_DIR}" ABSOLUTE)
endif()
set(archive "${cargo_dir}/release/libtms.a")
set(bridge_dir "${cargo_dir}/cxxbridge")
file(MAKE_DIRECTORY "${bridge_dir}")

# Always run: only cargo knows what is out of date.
add_custom_target(tms_cargo
  COMMAND "${CMAKE_COMMAND}" -E env "CARGO_TARGET_DIR=${cargo_dir}"
    "${CARGO}" build --release --locked --lib
  WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}"
  BYPRODUCTS "${archive}" "${bridge_dir}/tms/src/ffi/mod.rs.h"
  USES_TERMINAL VERBATIM)

file(CONFIGURE OUTPUT "${PROJECT_BINARY_DIR}/empty.cpp" CONTENT "")
add_library(tms_core SHARED "${PROJECT_BINARY_DIR}/empty.cpp")
add_dependencies(tms_core tms_cargo)
find_package(Threads REQUIRED)
target_link_libraries(tms_core PRIVATE
  "$<LINK_LIBRARY:WHOLE_ARCHIVE,${archive}>" Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(tms_core PRIVATE
  LINKER:--gc-sections LINKER:-z,nodelete LINKER:-Bsymbolic-functions
  "LINKER:--version-script=${PROJECT_SOURCE_DIR}/cpp/core.map")
# The generated header names host.h by the crate's name, whatever the checkout is called.
configure_file(src/ffi/host.h bridge/tms/src/ffi/host.h COPYONLY)
target_include_directories(tms_core SYSTEM INTERFACE
  "$<BUILD_INTERFACE:${bridge_dir};${PROJECT_BINARY_DIR}/bridge>")
