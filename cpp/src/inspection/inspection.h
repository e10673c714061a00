/// The core names its statistics. The ops pass them on as they are, and the C++ API has structs.
#pragma once

#include <tms/tms.h>

#include <algorithm>

#include "base/bridge.h"

namespace tms {

template <typename Struct>
using Fields = std::initializer_list<std::pair<const char*, std::int64_t Struct::*>>;

template <typename Struct>
Struct filled(const rust::Vec<core::Figure>& figures, Fields<Struct> fields) {
  Struct result;
  for (const auto& [name, member] : fields) {
    const auto is_wanted = [wanted = rust::Str(name)](const core::Figure& figure) {
      return rust::Str(figure.name) == wanted;
    };
    const auto found = std::find_if(figures.begin(), figures.end(), is_wanted);
    TORCH_INTERNAL_ASSERT(found != figures.end(), "tms: the core has no figure named ", name);
    result.*member = found->value;
  }
  return result;
}

}  // namespace tms
