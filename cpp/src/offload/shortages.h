/// Having the offloads that have no fixed budget give way when memory runs out.
#pragma once

#include "offload/weight.h"
#include "regions/callbacks.h"

namespace tms {

void give_way_in_shortages(const std::shared_ptr<WeightSet>& set);

/// Whether an offload on `device` has given memory back.
bool have_offloads_give_way(c10::Device device, std::size_t wanted) noexcept;

/// Runs `call`, which enters the core for an offload, and again each time that one has given way.
template <typename Call>
auto with_room(c10::Device device, const Call& call) {
  return retrying([&] { return checked(call); },
                  [&](int /*attempt*/) { return have_offloads_give_way(device, 0); });
}

}  // namespace tms
