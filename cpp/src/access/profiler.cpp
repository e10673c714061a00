#include "access/profiler.h"

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <map>

#include "adopt/adopt.h"
#include "base/storage.h"

namespace tms::access {
namespace {

/// The constructor of `RawTensorMetadataBase`, the one place where the profiler asks for an
/// address.
constexpr std::string_view kSymbol =
    "_ZN5torch8profiler4impl21RawTensorMetadataBaseC2ERKN2at6TensorE";

using Describe = void (*)(void* metadata, const at::Tensor& tensor);

Describe original = nullptr;

void describe(void* metadata, const at::Tensor& tensor) {
  c10::StorageImpl* storage = storage_of(tensor);
  if (storage == nullptr || tensor.is_nested() || !core::is_claimed(raw_address(*storage))) {
    original(metadata, tensor);
    return;
  }
  const c10::Storage open(c10::Storage::use_byte_size_t(), storage->nbytes(),
                          {pointer(start_of(*storage)), storage->device()});
  const at::Tensor stand_in = view_of(open, tensor.dtype());
  stand_in.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides());
  original(metadata, stand_in);
}

/// The entry of torch's offset table through which it calls that constructor, made writable, or
/// null.
Describe* find_slot() {
  void* library = dlopen("libtorch_cpu.so", RTLD_LAZY | RTLD_NOLOAD);
  const link_map* map = nullptr;
  if (library == nullptr || dlinfo(library, RTLD_DI_LINKMAP, static_cast<void*>(&map)) != 0) {
    return nullptr;
  }
  original = reinterpret_cast<Describe>(dlsym(library, std::string(kSymbol).c_str()));
  std::map<ElfW(Sxword), std::size_t> tables;
  for (const ElfW(Dyn)* entry = map->l_ld; entry->d_tag != DT_NULL; ++entry) {
    tables[entry->d_tag] = entry->d_un.d_ptr;
  }
  const auto* symbols = static_cast<const ElfW(Sym)*>(pointer(tables[DT_SYMTAB]));
  const auto* calls = static_cast<const ElfW(Rela)*>(pointer(tables[DT_JMPREL]));
  for (const ElfW(Rela) & call : c10::ArrayRef(calls, tables[DT_PLTRELSZ] / sizeof(ElfW(Rela)))) {
    if (map->l_addr + symbols[ELF64_R_SYM(call.r_info)].st_value ==
        reinterpret_cast<std::size_t>(original)) {
      const std::size_t slot = map->l_addr + call.r_offset;
      const std::size_t page = getpagesize();
      const bool is_writable =
          mprotect(pointer(slot / page * page), page, PROT_READ | PROT_WRITE) == 0;
      return is_writable ? static_cast<Describe*>(pointer(slot)) : nullptr;
    }
  }
  return nullptr;
}

Describe* slot = nullptr;
bool has_looked = false;

}  // namespace

void set_profiler_hook(bool is_on) {
  if (is_on && !std::exchange(has_looked, true)) {
    slot = find_slot();
  }
  if (slot != nullptr) {
    *slot = is_on ? &describe : original;
  }
}

}  // namespace tms::access
