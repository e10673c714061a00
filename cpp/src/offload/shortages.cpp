#include "offload/shortages.h"

#include <algorithm>

#include "access/seal.h"

namespace tms {
namespace {

using WeakSets = std::vector<std::weak_ptr<WeightSet>>;

/// `access::mutex()` guards it. It is never destroyed, because tensors outlive static objects.
WeakSets& known_sets() {
  static auto* const sets = new WeakSets;
  return *sets;
}

}  // namespace

void give_way_in_shortages(const std::shared_ptr<WeightSet>& set) {
  const std::scoped_lock lock(access::mutex());
  WeakSets& sets = known_sets();
  const auto is_dead = [](const std::weak_ptr<WeightSet>& known) { return known.expired(); };
  sets.erase(std::remove_if(sets.begin(), sets.end(), is_dead), sets.end());
  sets.emplace_back(set);
}

bool have_offloads_give_way(c10::Device device, std::size_t wanted) noexcept {
  std::unique_lock lock(access::mutex());
  const WeakSets sets = known_sets();
  lock.unlock();
  return std::any_of(sets.begin(), sets.end(), [&](const std::weak_ptr<WeightSet>& known) {
    const std::shared_ptr<WeightSet> set = known.lock();
    bool has_given = false;
    try {
      if (set && set->device == device) {
        python::without_gil([&] { has_given = set->core->give_way(wanted); });
      }
    } catch (const rust::Error& error) {
      core::warn(bytes(error.what()));
    }
    return has_given;
  });
}

}  // namespace tms
