#include "offload/casts.h"

#include <ATen/autocast_mode.h>

#include "adopt/adopt.h"

namespace tms {
namespace {

thread_local CastCollector* innermost = nullptr;

/// The same view, which neither autograd nor Python knows of.
at::Tensor plain_view(const at::Tensor& tensor) {
  at::Tensor view = tms::view_of(tensor.storage(), tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                    tensor.storage_offset());
  return view;
}

}  // namespace

CastCollector::CastCollector() : outer_(std::exchange(innermost, this)) {}

CastCollector::~CastCollector() {
  innermost = outer_;
  for (auto& [copy, weight] : casts_) {
    if (const SharedStorage saved = copy.lock()) {
      weight.set->casts.add(saved);
      attach(*saved, std::move(weight));
    }
  }
}

bool CastCollector::is_needed(std::string_view op, c10::Device device) {
  // A custom op may keep or change a copy that it has made itself.
  return at::autocast::is_autocast_enabled(device.type()) && op.rfind("aten::", 0) == 0;
}

void CastCollector::observe(std::string_view op, c10::ArrayRef<const c10::IValue> arguments) {
  if (innermost == nullptr || op != "aten::copy_" || !arguments[1].isTensor()) {
    return;
  }
  const at::Tensor& copy = arguments[0].toTensor();
  const at::Tensor& source = arguments[1].toTensor();
  c10::StorageImpl* const from = storage_of(source);
  c10::StorageImpl* const to = storage_of(copy);
  const Weight* weight = from != nullptr ? Weight::of(*from) : nullptr;
  // Autocast turns itself off while it converts the arguments and runs the op.
  if (weight != nullptr && !weight->cast && to != nullptr && !is_offloaded(*to) &&
      !at::autocast::is_autocast_enabled(source.device().type()) &&
      copy.dtype() != source.dtype() && copy.device() == source.device() &&
      copy.nbytes() == to->nbytes() && !source.is_neg() && source.is_floating_point()) {
    const Cast cast{plain_view(source), copy.scalar_type(), copy.strides().vec(), weight->writes};
    innermost->casts_.emplace_back(copy.storage().getWeakStorageImpl(),
                                   Weight{weight->set, weight->index, weight->home, cast});
  }
}

bool is_current(const Cast& cast) {
  const Weight* source = Weight::of(*storage_of(cast.source));
  return source != nullptr && source->writes == cast.writes;
}

c10::DataPtr repeat(const Cast& cast) {
  // No mode, transform or tracer of this thread should see these ops.
  const c10::impl::ForceDispatchKeyGuard unseen(
      c10::DispatchKeySet(c10::DispatchKey::BackendSelect),
      c10::default_excluded_set | c10::autograd_dispatch_keyset_with_ADInplaceOrView);
  at::Tensor copy = cast.source.new_empty_strided(cast.source.sizes(), cast.strides, cast.dtype);
  return copy.copy_(cast.source).storage().set_data_ptr({nullptr, copy.device()});
}

}  // namespace tms
