#include "checkpoint/save.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <set>

#include "access/hold.h"
#include "checkpoint/dtypes.h"
#include "copy/copy.h"

namespace tms {
namespace {

constexpr std::size_t kBuffer = std::size_t{64} << 20;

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

rust::Box<core::Hold> hold_if_named_well(const NamedTensors& tensors) {
  std::set<std::string_view> names{"__metadata__"};
  for (const auto& [name, tensor] : tensors) {
    TORCH_CHECK_VALUE(names.insert(name).second, "tms: cannot save \"", name,
                      "\": that name is taken");
    TORCH_CHECK_VALUE(tensor.defined(), "tms: cannot save \"", name, "\", which is undefined");
  }
  return access::hold(access::tensors_in(tensors));
}

}  // namespace

Saving::Saving(const NamedTensors& tensors, std::string_view path, Packed packed,
               const std::map<std::string, std::string>& metadata)
    : hold_(hold_if_named_well(tensors)) {
  // The widest elements go first, so that every tensor is aligned in the file and in the buffer.
  std::multimap<std::size_t, const NamedTensors::value_type*, std::greater<>> by_width;
  for (const auto& named : tensors) {
    by_width.emplace(named.second.itemsize(), &named);
  }
  std::vector<core::Stored> described;
  std::size_t total = 0;
  for (const auto& [width, named] : by_width) {
    total += described.emplace_back(describe(named->first, named->second)).len;
  }
  std::vector<core::Note> notes;
  notes.reserve(metadata.size());
  for (const auto& [key, value] : metadata) {
    notes.push_back({std::string(text(key)), std::string(text(value))});
  }

  const Outside outside;
  writer_ = checked([&] {
    return core::begin_saving(bytes(path), {described.data(), described.size()},
                              {notes.data(), notes.size()}, packed == Packed::Yes);
  });
  buffer_ = at::empty({count(std::min(total, kBuffer))}, at::kByte);
  for (const auto& [width, named] : by_width) {
    queue(named->second.detach());
  }
}

void Saving::queue(const at::Tensor& tensor) {
  if (tensor.nbytes() > buffer_.nbytes()) {
    const std::size_t row = tensor.nbytes() / tensor.size(0);
    for (const at::Tensor& part :
         row > buffer_.nbytes() ? tensor.unbind() : tensor.split(count(buffer_.nbytes() / row))) {
      queue(part);
    }
  } else if (tensor.numel() > 0) {
    parts_.push_back(tensor);
  }
}

bool Saving::step() {
  if (!writer_) {
    return false;
  }
  if (parts_.empty()) {
    rust::Box<core::Writer> writer = std::move(*writer_);
    writer_.reset();
    checked([&] { core::finish_saving(std::move(writer)); });
    return false;
  }
  std::vector<Copy> copies;
  std::size_t used = 0;
  for (; !parts_.empty() && used + parts_.front().nbytes() <= buffer_.nbytes();
       parts_.pop_front()) {
    const at::Tensor& part = parts_.front();
    const at::Tensor bytes = buffer_.narrow(0, count(used), count(part.nbytes()));
    copies.push_back({part, bytes.view(part.scalar_type()).view(part.sizes())});
    used += part.nbytes();
  }
  run(copies);
  const std::string_view data(static_cast<const char*>(buffer_.const_data_ptr()), used);
  checked([&] { (*writer_)->write(bytes(data)); });
  return true;
}

void save(const NamedTensors& tensors, std::string_view path, Packed packed) {
  for (Saving saving(tensors, path, packed); saving.step();) {
  }
}

}  // namespace tms
