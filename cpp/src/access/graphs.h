/// The tagged memory that a CUDA graph uses. A replay runs no op, so it is checked as a whole.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>

#include "access/observer.h"
#include "base/storage.h"

namespace tms::access {

/// From its construction until `end_capture`, it collects what is used on streams that are being
/// captured.
class GraphUses : Scoped {
 public:
  GraphUses();
  ~GraphUses();

  /// Returns whether the graph uses any tag.
  bool end_capture();

  /// Waits for the memory that is arriving, and throws if any is paused.
  void before_replay() const;

  static bool is_any_collecting();

  /// These do nothing unless the current stream of the memory's device is being captured.
  static void note(c10::StorageImpl& storage);
  static void note(c10::Device device, Extent memory);

 private:
  std::optional<InputDemand> demand_{std::in_place};
  std::map<std::string, std::set<Extent>> by_tag_;
};

}  // namespace tms::access
