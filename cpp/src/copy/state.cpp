/// `copy_state` and `read_backup`: what may be copied where.

#include <ATen/ops/empty.h>

#include <algorithm>
#include <map>
#include <set>
#include <tuple>

#include "access/hold.h"
#include "access/storages.h"
#include "copy/copy.h"
#include "cuda/support.h"
#include "offload/changes.h"

namespace tms {
namespace {

constexpr std::size_t kMostProblemsListed = 100;

/// How much is read at once beside a swap. The link brings this in about a millisecond.
constexpr std::size_t kStep = std::size_t{64} << 20;

/// Tied tensors have the same view.
using View =
    std::tuple<std::size_t, c10::ScalarType, std::vector<std::int64_t>, std::vector<std::int64_t>>;

View view_of(const at::Tensor& tensor) {
  const bool is_dense = tensor.defined() && tensor.has_storage() && !tensor.is_nested();
  const std::size_t start = is_dense && tensor.numel() > 0 ? extent_of(tensor).start : 0;
  if (start == 0) {
    return {address(tensor.unsafeGetTensorImpl()), {}, {}, {}};
  }
  return {start, tensor.scalar_type(), tensor.sizes().vec(), tensor.strides().vec()};
}

bool have_equal_values(const at::Tensor& one, const at::Tensor& other, const Switching& switching) {
  const Outside outside;
  const auto new_copy = [&] { return at::empty(one.sizes(), one.dtype()); };
  const std::vector<Copy> copies{{one, new_copy()}, {other, new_copy()}};
  run(copies, switching);
  const auto raw = [](const Copy& copy) { return copy.target.flatten().view(at::kByte); };
  return raw(copies[0]).equal(raw(copies[1]));
}

/// Pairs the tensors of a source and a target by name.
class Matching {
 public:
  Matching(const NamedTensors& source, const NamedTensors& target, Switching switching)
      : switching(std::move(switching)) {
    const std::map<std::string, at::Tensor> sources(source.begin(), source.end());
    std::set<std::string> matched;
    for (const auto& [name, tensor] : target) {
      if (const auto found = sources.find(name); found != sources.end()) {
        add(name, {found->second, tensor});
        matched.insert(name);
      }
    }
    // One name is enough for tied weights, as a checkpoint has them.
    for (const auto& [name, tensor] : target) {
      if (matched.count(name) == 0 && written_.count(view_of(tensor)) == 0) {
        problems.push_back(name + ": missing from the source");
      }
    }
    for (const auto& [name, tensor] : source) {
      if (matched.count(name) == 0 && read_.count(view_of(tensor)) == 0) {
        problems.push_back(name + ": missing from the target");
      }
    }
    find_overwritten_sources();
  }

  Switching switching;
  std::vector<Copy> copies;
  std::vector<std::string> problems;

 private:
  void add(const std::string& name, const Copy& copy) {
    read_.insert(view_of(copy.source));
    if (const std::string problem = obstacle(copy, switching); !problem.empty()) {
      problems.push_back(name + ": " + problem);
      return;
    }
    const auto [first, is_new] = written_.try_emplace(view_of(copy.target), name, copy.source);
    const auto& [first_name, first_source] = first->second;
    if (is_new) {
      copies.push_back(copy);
      named_copies_.emplace_back(name, copy);
    } else if (view_of(first_source) != view_of(copy.source) &&
               !have_equal_values(first_source, copy.source, switching)) {
      problems.push_back(name + ": tied to " + first_name +
                         " in the target, but not in the source");
    }
  }

  /// The copies run in no set order, so a target must not lie in the source of another copy.
  void find_overwritten_sources() {
    std::map<std::size_t, std::size_t> source_ends;
    for (const Copy& copy : copies) {
      const Extent extent = extent_of(copy.source);
      if (view_of(copy.source) != view_of(copy.target) &&
          copy.source.is_non_overlapping_and_dense()) {
        source_ends[extent.start] = std::max(source_ends[extent.start], extent.start + extent.len);
      }
    }
    std::size_t furthest = 0;
    for (auto& [start, end] : source_ends) {
      furthest = end = std::max(end, furthest);
    }
    for (const auto& [name, copy] : named_copies_) {
      const Extent extent = extent_of(copy.target);
      const auto after = source_ends.lower_bound(extent.start + extent.len);
      if (extent.len > 0 && view_of(copy.source) != view_of(copy.target) &&
          copy.target.is_non_overlapping_and_dense() && after != source_ends.begin() &&
          std::prev(after)->second > extent.start) {
        problems.push_back(name + ": the target overlaps the source of another name");
      }
    }
  }

  std::vector<std::pair<std::string, Copy>> named_copies_;
  std::set<View> read_;
  std::map<View, std::pair<std::string, at::Tensor>> written_;
};

void wait_for_memory(const core::Hold& hold, const at::Tensor& target) {
  if (c10::StorageImpl* storage = storage_of(target); storage != nullptr && is_in_heap(*storage)) {
    const c10::Device device = target.device();
    const std::size_t stream = device.is_cuda() ? cuda::uncaptured_stream(device.index()) : 0;
    checked(
        [&] { hold.wait_for({start_of(*storage), storage->nbytes()}, index_of(device), stream); });
    access::reseal(*storage);
  }
}

/// Follows the swap, which saves the sources in the order of their addresses. The last copies are
/// only queued, so that the caller can launch a pass while they run.
void run_beside_swap(std::vector<Copy> copies, const core::Hold& hold, const Switching& switching) {
  std::sort(copies.begin(), copies.end(), [](const Copy& one, const Copy& other) {
    return extent_of(one.source) < extent_of(other.source);
  });
  std::vector<Copy> step;
  std::size_t len = 0;
  for (const Copy& copy : copies) {
    if (len + copy.source.nbytes() > kStep) {
      run(std::exchange(step, {}), switching);
      len = 0;
    }
    wait_for_memory(hold, copy.target);
    step.push_back(copy);
    len += copy.source.nbytes();
  }
  run(step, switching);
}

void require_paused(const at::Tensor& tensor) {
  TORCH_CHECK_VALUE(tensor.defined() && tensor.has_storage() && !tensor.is_quantized(),
                    "tms: only a dense tensor's backup can be read");
  if (tensor.numel() == 0) {
    return;
  }
  TORCH_CHECK_VALUE(extent_of(tensor).start != 0,
                    "tms: the tensor's storage has been shrunk or freed");
  const std::optional<std::string> tag = tag_of(tensor);
  TORCH_CHECK_VALUE(tag.has_value(), "tms: the tensor is in no tag");
  const core::Contents contents = contents_of(tensor);
  // A partial pause leaves some tensors in place, and the caller does not know which.
  TORCH_CHECK(contents == core::Contents::Resident ? is_paused(*tag)
                                                   : contents != core::Contents::Discarded,
              "tms: cannot read a tensor of tag \"", *tag, "\": ",
              contents == core::Contents::Resident ? "it is not paused" : "it has no backup");
}

}  // namespace

void copy_state(const NamedTensors& source, const NamedTensors& target, bool is_dry_run) {
  const std::vector<at::Tensor> targets = access::tensors_in(target);
  const PlannedWrites writes(targets);
  const std::vector<std::size_t> from = access::starts_of(access::tensors_in(source));
  const std::vector<std::size_t> to = access::starts_of(targets);
  const auto hold = checked(
      [&] { return core::hold_for_copy({from.data(), from.size()}, {to.data(), to.size()}); });
  Switching switching;
  for (const rust::String& tag : hold->switching_tags()) {
    switching.emplace(tag);
  }
  const Matching matching(source, target, switching);
  const c10::ArrayRef<std::string> problems = matching.problems;
  const std::size_t listed = std::min(problems.size(), kMostProblemsListed);
  TORCH_CHECK_VALUE(
      problems.empty(), "tms: nothing was copied, because these do not match:\n  ",
      c10::Join("\n  ", problems.slice(0, listed)),
      listed < problems.size() ? c10::str("\n  and ", problems.size() - listed, " more") : "");
  if (is_dry_run) {
    return;
  }
  for (const Copy& copy : matching.copies) {
    writes.require(copy.target);
  }
  if (switching.empty()) {
    run(matching.copies);
    finish(matching.copies);
  } else {
    run_beside_swap(matching.copies, *hold, switching);
  }
}

void copy_state(const NamedTensors& source, const NamedTensors& target) {
  copy_state(source, target, false);
}

void read_backup(const at::Tensor& tensor, const at::Tensor& out) {
  const PlannedWrites writes(out);
  const auto hold = access::hold({tensor, out});
  require_paused(tensor);
  const std::string problem = obstacle({tensor, out});
  TORCH_CHECK_VALUE(problem.empty(), "tms: cannot read the backup into `out`: ", problem);
  run({{tensor, out}});
}

at::Tensor read_backup(const at::Tensor& tensor) {
  const auto hold = access::hold(tensor);
  require_paused(tensor);
  const Outside outside;
  const Extent extent = extent_of(tensor);
  const at::Tensor copy = at::empty({count(extent.len / tensor.itemsize())}, tensor.dtype());
  if (extent.len > 0) {
    const core::Copy read{extent.start, address(copy.mutable_data_ptr()), extent.len};
    checked([&] { core::read({&read, 1}, kCpu, 0); });
  }
  at::Tensor result = copy.as_strided(tensor.sizes(), tensor.strides());
  result._set_conj(tensor.is_conj());
  result._set_neg(tensor.is_neg());
  return result;
}

}  // namespace tms
