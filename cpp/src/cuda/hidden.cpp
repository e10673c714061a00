/// Torch tells an allocator nothing but a size, so these allocations are known by who is asking.
/// Walking the stack takes microseconds, and is done only after a cheaper test.

#include "cuda/hidden.h"

#include <ATen/core/dispatch/Dispatcher.h>
#include <dlfcn.h>
#include <execinfo.h>
#include <link.h>
#include <tms/tms.h>
#include <torch/library.h>

#include <algorithm>
#include <array>
#include <vector>

#include "base/bridge.h"

namespace tms::cuda {
namespace {

struct Code {
  std::size_t start = 0;
  std::size_t len = 0;

  [[nodiscard]] bool contains(const void* instruction) const {
    return address(instruction) - start < len;
  }
};

/// Those of the mangled `names` that this version of torch has.
std::vector<Code> functions(std::initializer_list<const char*> names) {
  void* library = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  std::vector<Code> found;
  for (const char* name : names) {
    const void* start = dlsym(library, name);
    Dl_info info{};
    void* symbol = nullptr;
    if (start != nullptr && dladdr1(start, &info, &symbol, RTLD_DL_SYMENT) != 0) {
      found.push_back({address(start), static_cast<const ElfW(Sym)*>(symbol)->st_size});
    }
  }
  return found;
}

/// The loaded segment that holds `function`: all the code of its library.
Code segment_around(Code function) {
  const auto widen = [](dl_phdr_info* library, std::size_t /*size*/, void* context) {
    Code& code = *static_cast<Code*>(context);
    for (const ElfW(Phdr) & header : c10::ArrayRef(library->dlpi_phdr, library->dlpi_phnum)) {
      const Code segment{library->dlpi_addr + header.p_vaddr, header.p_memsz};
      if (header.p_type == PT_LOAD && segment.contains(pointer(code.start))) {
        code = segment;
        return 1;
      }
    }
    return 0;
  };
  dl_iterate_phdr(widen, &function);
  return function;
}

template <int Depth>
bool is_called_by(const std::vector<Code>& callers) {
  std::array<void*, Depth> frames{};
  const int count = backtrace(frames.data(), Depth);
  return std::any_of(frames.begin(), frames.begin() + count, [&](const void* frame) {
    return std::any_of(callers.begin(), callers.end(),
                       [&](const Code& caller) { return caller.contains(frame); });
  });
}

void run_outside(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                 torch::jit::Stack* stack) {
  const Outside outside;
  op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
}

}  // namespace

bool is_workspace(const void* caller) {
  static const std::vector<Code> callers = functions({
      "_ZN2at4cuda24getCurrentCUDABlasHandleEv",
      "_ZN2at4cuda24getCurrentCUDABlasHandleEb",
      "_ZN2at4cuda37getCurrentCUDABlasHandleWithWorkspaceEv",
      "_ZN2at4cuda22getCUDABlasLtWorkspaceEv",
      "_ZN2at4cuda22getCUDABlasLtWorkspaceEm",
      "_ZN2at4cuda25allocateCUDABlasWorkspaceEm",
  });
  // Ordinary tensors are allocated from libtorch_cpu.
  static const Code library = callers.empty() ? Code{} : segment_around(callers.front());
  return library.contains(caller) && is_called_by<10>(callers);
}

bool is_generator_state(std::size_t len) {
  static const std::vector<Code> callers = functions({
      "_ZN2at17CUDAGeneratorImpl14register_graphEPNS_4cuda9CUDAGraphE",
      "_ZN2at4cuda9CUDAGraph13capture_beginESt4pairIyyE21cudaStreamCaptureMode",
      "_ZN2at4cuda9CUDAGraph24register_generator_stateERKNS_9GeneratorE",
  });
  return len == sizeof(std::int64_t) && is_called_by<32>(callers);
}

// The dropout state of cuDNN's recurrent layers comes from an op. Every thread has this key set.
TORCH_LIBRARY_IMPL(aten, ADInplaceOrView, library) {
  library.impl("_cudnn_init_dropout_state",
               torch::CppFunction::makeFromBoxedFunction<&run_outside>());
}

}  // namespace tms::cuda
