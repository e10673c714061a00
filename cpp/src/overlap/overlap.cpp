#include "overlap/overlap.h"

#include <set>

#include "access/observer.h"
#include "base/python.h"
#include "base/storage.h"
#include "cuda/support.h"
#include "regions/scopes.h"

namespace tms {
namespace {

/// One open `Overlap`.
struct Pass {
  std::optional<rust::Box<core::PassLease>> lease;
  Pending pending;
  std::vector<core::Span> order = {};
  std::set<std::size_t> seen = {};
  bool has_thrown = false;
  access::InputDemand demand = {};
};

/// Innermost last.
thread_local std::vector<Pass> passes;

void hold_current_streams(const Pending& pending) {
  const std::vector<std::int16_t> devices = cuda::started_devices();
  for (const std::int16_t device : devices) {
    pending.wait(cuda::current_stream(static_cast<c10::DeviceIndex>(device)));
  }
  if (devices.empty()) {
    pending.wait();
  }
}

}  // namespace

void Pending::wait_for(c10::ArrayRef<at::Tensor> tensors, std::optional<c10::Stream> stream) const {
  for (const at::Tensor& tensor : tensors) {
    if (tensor.defined() && !tensor.has_storage()) {
      // The memory of a sparse tensor is not known.
      stream ? wait(*stream) : hold_current_streams(*this);
    }
    c10::StorageImpl* storage = storage_of(tensor);
    if (storage == nullptr || !core::is_claimed(raw_address(*storage))) {
      continue;
    }
    access::before_use(*storage, stream);
    if (is_offloaded(*storage)) {
      wait();
    }
    if (const std::string tag = paused_tag_of(memory_of(tensor)); !tag.empty()) {
      // If this resume has failed, its failure is the cause.
      wait();
      TORCH_CHECK_VALUE(false, "tms: cannot wait for a tensor of tag \"", tag,
                        "\", which is paused and is not being resumed");
    }
  }
}

void set_order(c10::ArrayRef<at::Tensor> tensors) {
  std::vector<core::Span> order;
  for (const at::Tensor& tensor : tensors) {
    const Extent memory = memory_of(tensor);
    order.push_back({memory.start, memory.len});
  }
  core::set_order({order.data(), order.size()});
}

void enter_overlap(const Tags& tags) {
  rust::Box<core::PassLease> lease = overlap::request_lease(tags);
  checked([&] { lease->wait(Seconds::max().count()); });
  overlap::enter(tags, std::move(lease));
}

void exit_overlap() {
  TORCH_CHECK(!passes.empty(), "tms: cannot exit an overlap: this thread has not entered one");
  const Pass pass = std::move(passes.back());
  passes.pop_back();
  core::set_order({pass.order.data(), pass.order.size()});
  if (!pass.has_thrown) {
    hold_current_streams(pass.pending);
  }
}

rust::Box<core::PassLease> overlap::request_lease(const Tags& tags) {
  return checked([&] { return core::request_pass(Names(tags.names()).slice()); });
}

void overlap::enter(const Tags& tags, std::optional<rust::Box<core::PassLease>> lease) {
  passes.push_back({std::move(lease), wake(tags)});
}

void overlap::note_use(c10::StorageImpl& storage) {
  for (Pass& pass : passes) {
    if (const std::size_t start = start_of(storage); pass.seen.insert(start).second) {
      pass.order.push_back({start, storage.nbytes()});
    }
  }
}

void overlap::before_any_use() {
  reporting_once([] {
    for (const Pass& pass : passes) {
      python::without_gil([&] { hold_current_streams(pass.pending); });
    }
  });
}

void overlap::note_failure() {
  for (Pass& pass : passes) {
    pass.has_thrown = true;
  }
}

}  // namespace tms
