# tms's preload shim again, under the name and in the place where frameworks look for the original's.
cmake_minimum_required(VERSION 3.24)
project(tms_stand_in LANGUAGES CXX)

include(../../cmake/preload.cmake)

option(TMS_PORTABLE "Build for other machines, and so name no path of this one" OFF)

# It finds tms in the same site-packages, or else where tms is now.
if(NOT TMS_PORTABLE)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c
      "import importlib.util as u; print(u.find_spec('tms').submodule_search_locations[0] + '/lib')"
    OUTPUT_VARIABLE installed OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
endif()
set_target_properties(tms_preload PROPERTIES
  PREFIX "" OUTPUT_NAME torch_memory_saver_hook_mode_preload.abi3
  INSTALL_RPATH "$ORIGIN/tms/lib;${installed}")
install(TARGETS tms_preload LIBRARY DESTINATION .)
