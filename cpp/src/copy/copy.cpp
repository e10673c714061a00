#include "copy/copy.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>

#include <map>

#include "cuda/support.h"

namespace tms {
namespace {

/// The most memory in which a backup's elements wait to be converted.
constexpr std::size_t kGpuStaging = std::size_t{256} << 20;
constexpr std::size_t kCpuStaging = std::size_t{64} << 20;
constexpr std::size_t kAlignment = 512;

/// A tensor that is expanded along a dimension has one element there.
Copy without_repeats(Copy copy) {
  for (std::int64_t dim = 0; dim < copy.target.dim(); ++dim) {
    if (copy.target.size(dim) > 1 && copy.target.stride(dim) == 0 && copy.source.stride(dim) == 0) {
      copy = {copy.source.narrow(dim, 0, 1), copy.target.narrow(dim, 0, 1)};
    }
  }
  return copy;
}

/// Whether the two tensors have the same bytes when they have the same values.
bool are_laid_out_alike(const Copy& copy) {
  const auto& [source, target] = copy;
  for (std::int64_t dim = 0; dim < source.dim(); ++dim) {
    if (source.size(dim) > 1 && source.stride(dim) != target.stride(dim)) {
      return false;
    }
  }
  return source.dtype() == target.dtype() && source.is_conj() == target.is_conj() &&
         source.is_neg() == target.is_neg();
}

bool is_needless(const Copy& copy) {
  return copy.source.numel() == 0 ||
         (extent_of(copy.source).start == extent_of(copy.target).start && are_laid_out_alike(copy));
}

/// Reads backups into targets, decoding on one device. What cannot go straight to its target goes
/// through a staging tensor there, from which torch converts it.
class BackupReader {
 public:
  BackupReader(c10::Device device, const std::vector<Copy>& copies) : device_(device) {
    std::size_t staged = 0;
    for (const Copy& copy : copies) {
      staged += goes_straight(copy) ? 0 : extent_of(copy.source).len + kAlignment;
    }
    if (staged > 0) {
      const std::size_t len = std::min(staged, device.is_cpu() ? kCpuStaging : kGpuStaging);
      staging_ = at::empty({count(len)}, at::device(device).dtype(at::kByte));
    }
    for (const Copy& copy : copies) {
      if (goes_straight(copy)) {
        const Extent extent = extent_of(copy.source);
        reads_.push_back({extent.start, address(copy.target.mutable_data_ptr()), extent.len});
      } else {
        stage(copy);
      }
    }
  }

  void flush() {
    const std::size_t stream = device_.is_cuda() ? cuda::uncaptured_stream(device_.index()) : 0;
    checked([&] { core::read({reads_.data(), reads_.size()}, index_of(device_), stream); });
    for (const auto& [staged, target] : conversions_) {
      target.copy_(staged);
    }
    reads_.clear();
    conversions_.clear();
    used_ = 0;
  }

 private:
  [[nodiscard]] bool goes_straight(const Copy& copy) const {
    return copy.target.device() == device_ && copy.target.is_non_overlapping_and_dense() &&
           are_laid_out_alike(copy) && !is_offloaded(*storage_of(copy.target));
  }

  void stage(const Copy& copy) {
    const auto& [source, target] = copy;
    const Extent extent = extent_of(source);
    if (extent.len > staging_.nbytes()) {
      stage_halves(copy);
      return;
    }
    if (used_ + extent.len > staging_.nbytes()) {
      flush();
    }
    const at::Tensor bytes = staging_.narrow(0, count(used_), count(extent.len));
    at::Tensor staged =
        bytes.view(source.scalar_type()).as_strided(source.sizes(), source.strides());
    staged._set_conj(source.is_conj());
    staged._set_neg(source.is_neg());
    reads_.push_back({extent.start, address(bytes.mutable_data_ptr()), extent.len});
    conversions_.push_back({staged, target});
    used_ += (extent.len + kAlignment - 1) / kAlignment * kAlignment;
  }

  /// Cuts across the dimension that reaches furthest in the source.
  void stage_halves(const Copy& copy) {
    const auto reach = [&](std::int64_t dim) {
      return (copy.source.size(dim) - 1) * copy.source.stride(dim);
    };
    std::int64_t widest = 0;
    for (std::int64_t dim = 1; dim < copy.source.dim(); ++dim) {
      widest = reach(dim) > reach(widest) ? dim : widest;
    }
    const std::vector<at::Tensor> sources = copy.source.chunk(2, widest);
    const std::vector<at::Tensor> targets = copy.target.chunk(2, widest);
    stage({sources[0], targets[0]});
    stage({sources[1], targets[1]});
  }

  c10::Device device_;
  at::Tensor staging_;
  std::size_t used_ = 0;
  std::vector<core::Copy> reads_;
  std::vector<Copy> conversions_;
};

void read_backups(const std::vector<Copy>& copies) {
  const c10::Device device = copies.front().target.device();
  try {
    const c10::DeviceGuard on_device(device);
    BackupReader(device, copies).flush();
  } catch (const c10::OutOfMemoryError&) {
    if (device.is_cpu()) {
      throw;
    }
    core::warn(
        bytes(device.str() + " has no room for staging, so a backup is unpacked on the CPU"));
    BackupReader(c10::kCPU, copies).flush();
  }
}

}  // namespace

const char* flaw(const at::Tensor& tensor) {
  if (!tensor.defined() || !tensor.has_storage() || tensor.is_quantized() || tensor.is_nested()) {
    return "is not a dense tensor";
  }
  if (tensor.is_meta()) {
    return "is on the meta device";
  }
  if (!tensor.is_cpu() && !tensor.is_cuda()) {
    return "is neither a CPU nor a CUDA tensor";
  }
  if (c10::StorageImpl* storage = storage_of(tensor);
      storage != nullptr && is_offloaded(*storage) && is_cast(*storage)) {
    return "is autocast's copy of an offloaded weight; pass a clone";
  }
  const bool has_memory = tensor.numel() == 0 || extent_of(tensor).start != 0;
  return has_memory ? nullptr : "has no memory, or its storage has been shrunk";
}

std::string obstacle(const Copy& copy, const Switching& switching) {
  const auto& [source, target] = copy;
  if (flaw(source) != nullptr || flaw(target) != nullptr) {
    return flaw(source) != nullptr ? c10::str("the source ", flaw(source))
                                   : c10::str("the target ", flaw(target));
  }
  if (source.sizes() != target.sizes()) {
    return c10::str("the source has shape ", source.sizes(), " and the target ", target.sizes());
  }
  if (is_needless(copy)) {
    return "";
  }
  if (!c10::canCast(source.scalar_type(), target.scalar_type())) {
    return c10::str("the source's ", source.dtype(), " does not fit the target's ", target.dtype());
  }
  if (contents_of(source) == core::Contents::Discarded) {
    return c10::str("the source has no backup, so pausing tag \"", tag_of(source).value_or(""),
                    "\" discarded it");
  }
  if (const std::string tag(paused_tag_of(whole_of(*storage_of(target))));
      !tag.empty() && switching.count(tag) == 0) {
    return c10::str("the target's tag \"", tag, "\" is paused; resume it first");
  }
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  if (at::has_internal_overlap(without_repeats(copy).target) == at::MemOverlap::Yes) {
    return "the target is expanded, and so cannot hold different values";
  }
  if (is_offloaded(*storage_of(source)) || is_offloaded(*storage_of(target)) ||
      is_in_backup(source)) {
    return "";
  }
  const at::MemOverlapStatus overlap = at::get_overlap_status(source, target);
  const bool overlaps =
      overlap == at::MemOverlapStatus::Partial || overlap == at::MemOverlapStatus::Full;
  return overlaps ? "the source and the target overlap" : "";
}

void run(const std::vector<Copy>& copies, const Switching& switching) {
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  const Outside outside;
  std::map<std::int16_t, std::vector<Copy>> stored;
  for (const Copy& whole : copies) {
    if (is_needless(whole)) {
      continue;
    }
    if (!whole.target.is_inference()) {
      whole.target.unsafeGetTensorImpl()->bump_version();
    }
    const Copy copy = without_repeats(whole);
    if (is_in_backup(copy.source) ||
        (!switching.empty() && switching.count(tag_of(copy.source).value_or("")) > 0)) {
      stored[index_of(copy.target.device())].push_back(copy);
    } else {
      copy.target.copy_(copy.source);
    }
  }
  for (const auto& [device, from_backups] : stored) {
    read_backups(from_backups);
  }
}

void finish(const std::vector<Copy>& copies) {
  for (const Copy& copy : copies) {
    checked([&] { core::finish_reads(index_of(copy.target.device())); });
  }
}

}  // namespace tms
