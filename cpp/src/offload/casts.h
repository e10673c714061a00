/// The copies that autocast makes of offloaded weights.
///
/// Autograd saves such a copy for the backward pass, and all the copies of a pass would be as large
/// as the model. So a copy gives up its memory when its op returns, and is made again for each op
/// that reads it.
#pragma once

#include "base/storage.h"

namespace tms {

/// Finds the copies that autocast makes within one op, and takes their memory when it is destroyed.
/// The sets of the op's weights are locked for as long as it exists.
class CastCollector : Scoped {
 public:
  CastCollector();
  ~CastCollector();

  /// Whether autocast may copy weights on `device` for the op of this name.
  static bool is_needed(std::string_view op, c10::Device device);

  /// Looks at an op of this thread that has been lent a weight.
  static void observe(std::string_view op, c10::ArrayRef<const c10::IValue> arguments);

 private:
  CastCollector* outer_;
  std::vector<std::pair<c10::weak_intrusive_ptr<c10::StorageImpl>, Weight>> casts_;
};

/// Whether the cast's source is still offloaded, and has not been written to.
bool is_current(const Cast& cast);

/// New memory with the contents of the cast.
c10::DataPtr repeat(const Cast& cast);

}  // namespace tms
