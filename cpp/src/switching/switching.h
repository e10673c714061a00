/// The one request behind every pause, resume and swap.
#pragma once

#include "base/bridge.h"

namespace tms {

struct Side {
  std::vector<std::string> names;
  bool is_all = false;
};

inline Side named_or_all(const Tags& tags) { return {tags.names(), tags.names().empty()}; }

/// As `Switch` in the core.
struct Switch {
  Side pause = {};
  Side resume = {};
  std::optional<std::size_t> amount = {};
  std::vector<core::Span> discarded = {};
};

/// Runs `request` in the background.
Pending start(const Switch& request);

}  // namespace tms
