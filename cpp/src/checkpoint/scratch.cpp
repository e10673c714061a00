#include "checkpoint/scratch.h"

#include <sys/mman.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <set>

#include "access/seal.h"
#include "base/bridge.h"

namespace tms {
namespace {

/// Each allocation is a mapping, and a process may have only about 65,000.
constexpr std::size_t kLeastScratch = std::size_t{1} << 20;

/// It needs `access::mutex()`.
struct Scratch {
  std::set<std::int64_t> regions;
  std::map<void*, std::size_t> lens;
};

/// Never destroyed: tensors outlive static objects.
Scratch& scratch() {
  static auto* const state = new Scratch;
  return *state;
}

/// The number of regions and mappings, which lets every other allocation skip the lock.
std::atomic<std::size_t> scratch_users{0};

template <typename Change>
auto with_scratch(const Change& change) {
  const std::scoped_lock lock(access::mutex());
  auto result = change(scratch());
  scratch_users = scratch().regions.size() + scratch().lens.size();
  return result;
}

}  // namespace

void use_scratch_files(std::int64_t region, bool is_on) {
  with_scratch([&](Scratch& state) {
    return is_on ? state.regions.insert(region).second : state.regions.erase(region) > 0;
  });
}

void* allocate_scratch(std::size_t len) {
  if (len < kLeastScratch || scratch_users == 0) {
    return nullptr;
  }
  const rust::Vec<std::uint64_t> open = core::current_regions();
  const bool is_wanted = with_scratch([&](const Scratch& state) {
    return std::any_of(open.begin(), open.end(),
                       [&](std::uint64_t id) { return state.regions.count(count(id)) > 0; });
  });
  if (!is_wanted) {
    return nullptr;
  }
  void* data = pointer(checked([&] { return core::map_scratch(len); }));
  with_scratch([&](Scratch& state) { return state.lens.emplace(data, len); });
  return data;
}

bool free_scratch(void* data) {
  if (scratch_users == 0) {
    return false;
  }
  const auto mapping = with_scratch([&](Scratch& state) { return state.lens.extract(data); });
  if (mapping) {
    munmap(data, mapping.mapped());
  }
  return !mapping.empty();
}

}  // namespace tms
