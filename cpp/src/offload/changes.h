/// Changing the tensors of an offload that exists.
#pragma once

#include <map>
#include <tuple>

#include "offload/weight.h"

namespace tms {

/// Tensors, each with the reason why it could not join an offload.
using Excluded = std::vector<std::tuple<at::Tensor, std::string>>;

/// Offloads `weights`, and gives `writable` ordinary memory within the budget. All are on the set's
/// device. They keep their storages, so every view follows.
Excluded add_members(const std::shared_ptr<WeightSet>& set, c10::ArrayRef<at::Tensor> weights,
                     c10::ArrayRef<at::Tensor> writable);

/// Makes room for new weights and new ordinary tensors of these sizes. If the budget is too small,
/// it throws and changes nothing.
void make_room(WeightSet& set, const std::vector<std::size_t>& weights,
               std::vector<std::size_t> companions);

/// For a call that writes to many tensors, and should write to all or none. It locks their
/// offloads, which has to come before any hold.
class PlannedWrites {
 public:
  explicit PlannedWrites(c10::ArrayRef<at::Tensor> tensors);

  /// Throws what an op would throw that wrote to one of the tensors.
  void require(const at::Tensor& tensor) const;

 private:
  struct Locked {
    std::unique_lock<std::recursive_mutex> lock;
    mutable bool is_writable = false;
  };

  std::map<std::shared_ptr<WeightSet>, Locked> sets_;
};

}  // namespace tms
