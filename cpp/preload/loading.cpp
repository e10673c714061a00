#include "loading.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace tms::preload {
namespace {

using Text = std::array<char, PATH_MAX>;

std::atomic<void*> loaded_core{nullptr};

void* open_core(int flags) {
  if (loaded_core == nullptr) {
    // By this library's run path, unless `import tms` has loaded it already.
    if (void* core = dlopen("libtms_core.so", RTLD_NOW | flags)) {
      loaded_core = core;
    }
  }
  return loaded_core;
}

/// `name`, relative to the folder of `library`.
Text beside(void* library, const char* name) {
  Text folder{};
  Text path{};
  if (dlinfo(library, RTLD_DI_ORIGIN, folder.data()) == 0) {
    std::snprintf(path.data(), path.size(), "%.3000s/%s", folder.data(), name);
  }
  return path;
}

/// The major and minor version that follow `label` near the start of a file, or zeros.
std::array<long, 2> version_in(const Text& path, const char* label) {
  Text text{};
  const int file = open(path.data(), O_RDONLY | O_CLOEXEC);
  if (file < 0) {
    return {};
  }
  const bool was_read = read(file, text.data(), text.size() - 1) > 0;
  close(file);
  char* next = was_read ? std::strstr(text.data(), label) : nullptr;
  if (next == nullptr) {
    return {};
  }
  const long major = std::strtol(next + std::strlen(label), &next, 10);
  return {major, *next == '.' ? std::strtol(next + 1, nullptr, 10) : 0};
}

}  // namespace

thread_local const char* failure = nullptr;

void* load_core() {
  void* core = open_core(0);
  failure = core != nullptr ? nullptr
                            : "tms: the preload shim cannot find libtms_core.so. Install torch-tms "
                              "beside it, or add tms/lib to LD_LIBRARY_PATH";
  return core;
}

void* core_in_use() {
  const char* request = std::getenv("TMS_INIT_ENABLE");
  return open_core(request != nullptr && std::strcmp(request, "0") != 0 ? 0 : RTLD_NOLOAD);
}

bool join_torch() {
  static std::atomic<bool> has_joined{false};
  void* torch = has_joined ? nullptr : dlopen("libc10_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  if (torch == nullptr) {
    return true;
  }
  void* core = load_core();
  if (core == nullptr) {
    return false;
  }
  // A child process may have another torch, which libtms would crash.
  const Text manifest = beside(torch, "../share/cmake/Torch/TorchConfigVersion.cmake");
  const std::array<long, 2> version = version_in(manifest, "PACKAGE_VERSION \"");
  // A build from source has one libtms, and the wheel has one for each version.
  Text name{"libtms.so"};
  if (version_in(beside(core, "build.json"), R"("torch": ")") != version) {
    std::snprintf(name.data(), name.size(), "torch-%ld.%ld-cuda/libtms.so", version[0], version[1]);
  }
  has_joined = dlopen("libtms.so", RTLD_NOW | RTLD_NOLOAD) != nullptr ||
               dlopen(beside(core, name.data()).data(), RTLD_NOW) != nullptr;
  if (!has_joined) {
    failure = "tms: this build of tms does not fit the process's torch, so no tensor can be paused";
  }
  return has_joined;
}

bool is_torch(const void* instruction) {
  Dl_info info{};
  return dladdr(instruction, &info) != 0 && std::strstr(info.dli_fname, "libc10_cuda") != nullptr;
}

}  // namespace tms::preload
