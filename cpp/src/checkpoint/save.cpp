#include <ATen/ops/empty.h>

#include <algorithm>
#include <map>
#include <set>

#include "access/hold.h"
#include "checkpoint/dtypes.h"
#include "copy.h"

namespace tms {
namespace {

constexpr std::size_t kStaging = std::size_t{64} << 20;

core::Stored describe(const std::string& name, const at::Tensor& tensor) {
  const auto refuse = [&](const auto&... reason) {
    TORCH_CHECK_VALUE(false, "tms: cannot save \"", name, "\", which ", reason...);
  };
  if (flaw(tensor) != nullptr) {
    refuse(flaw(tensor));
  }
  if (contents_of(tensor) == core::Contents::Discarded) {
    refuse("has no backup, so pausing tag \"", tag_of(tensor).value_or(""), "\" discarded it");
  }
  const Dtype* dtype = find_dtype(&Dtype::type, tensor.scalar_type());
  TORCH_CHECK_VALUE(dtype != nullptr && (dtype->packing == 1 || tensor.dim() > 0),
                    "tms: cannot save \"", name, "\": safetensors has no ", tensor.dtype(),
                    " tensor of shape ", tensor.sizes());
  core::Stored stored{std::string(text(name)), std::string(dtype->name), {}, 0, tensor.nbytes()};
  std::copy(tensor.sizes().begin(), tensor.sizes().end(), std::back_inserter(stored.shape));
  if (dtype->packing > 1) {
    stored.shape.back() *= dtype->packing;
  }
  return stored;
}

/// Passes tensors to a writer in row-major order, through a bounded buffer on the CPU.
class Stager {
 public:
  Stager(core::Writer& writer, std::size_t total)
      : writer_(writer), staging_(at::empty({count(std::min(total, kStaging))}, at::kByte)) {}

  /// The tensors must come with the widest elements first, so that each is aligned in the buffer.
  void add(const at::Tensor& tensor) {
    if (tensor.nbytes() > staging_.nbytes()) {
      const std::size_t row = tensor.nbytes() / tensor.size(0);
      for (const at::Tensor& part : row > staging_.nbytes()
                                        ? tensor.unbind()
                                        : tensor.split(count(staging_.nbytes() / row))) {
        add(part);
      }
      return;
    }
    if (used_ + tensor.nbytes() > staging_.nbytes()) {
      flush();
    }
    if (tensor.numel() > 0) {
      const at::Tensor bytes = staging_.narrow(0, count(used_), count(tensor.nbytes()));
      copies_.push_back({tensor, bytes.view(tensor.scalar_type()).view(tensor.sizes())});
      used_ += tensor.nbytes();
    }
  }

  void flush() {
    run(std::exchange(copies_, {}));
    const std::string_view data(static_cast<const char*>(staging_.const_data_ptr()),
                                std::exchange(used_, 0));
    checked([&] { writer_.write(bytes(data)); });
  }

 private:
  core::Writer& writer_;
  at::Tensor staging_;
  std::size_t used_ = 0;
  std::vector<Copy> copies_;
};

}  // namespace

void save(const NamedTensors& tensors, std::string_view path, Packed packed) {
  std::set<std::string_view> names{"__metadata__"};
  for (const auto& [name, tensor] : tensors) {
    TORCH_CHECK_VALUE(names.insert(name).second, "tms: cannot save \"", name,
                      "\": that name is taken");
    TORCH_CHECK_VALUE(tensor.defined(), "tms: cannot save \"", name, "\", which is undefined");
  }
  const auto hold = access::hold_named(tensors);
  // The widest elements go first, so that every tensor is aligned in the file.
  std::map<std::size_t, NamedTensors, std::greater<>> by_width;
  for (const auto& named : tensors) {
    by_width[named.second.itemsize()].push_back(named);
  }
  NamedTensors sorted;
  for (const auto& [width, same] : by_width) {
    sorted.insert(sorted.end(), same.begin(), same.end());
  }
  std::vector<core::Stored> described;
  std::size_t total = 0;
  for (const auto& [name, tensor] : sorted) {
    total += described.emplace_back(describe(name, tensor)).len;
  }

  const Outside outside;
  rust::Box<core::Writer> writer = checked([&] {
    return core::begin_saving(bytes(path), {described.data(), described.size()},
                              packed == Packed::Yes);
  });
  Stager stager(*writer, total);
  for (const auto& [name, tensor] : sorted) {
    stager.add(tensor.detach());
  }
  stager.flush();
  checked([&] { core::finish_saving(std::move(writer)); });
}

}  // namespace tms
