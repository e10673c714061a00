#include "overlap.h"

#include <atomic>
#include <set>

#include "cuda/support.h"
#include "dispatch.h"
#include "scopes.h"
#include "storage.h"

namespace tms {
namespace {

/// One open `Overlap`.
struct Pass {
  Pending pending;
  std::vector<core::Span> order;
  std::set<Extent> seen;
  bool has_thrown = false;
};

/// Innermost last.
thread_local std::vector<Pass> passes;

/// The passes of all threads. Torch's worker threads run ops for a pass that is not their own.
std::atomic<int> open_passes{0};

/// Holds `stream`, or else the tensor's current stream, until any resume has brought `memory`.
void hold(const at::Tensor& tensor, Extent memory, std::optional<c10::Stream> stream) {
  if (tensor.is_cuda() && !stream) {
    stream = cuda::current_stream(tensor.device().index());
  }
  // A stream that is being captured cannot wait for work outside its graph, so the caller waits.
  const bool is_queued = tensor.is_cuda() && stream && stream->device_type() == c10::kCUDA &&
                         !cuda::is_capturing(*stream);
  checked([&] {
    core::wait_for_span({memory.start, memory.len}, is_queued ? stream->device_index() : kCpu,
                        is_queued ? cuda::handle_of(*stream) : 0);
  });
}

void hold_current_streams(const Pending& pending) {
  const std::vector<std::int16_t> devices = cuda::started_devices();
  for (const std::int16_t device : devices) {
    pending.wait(cuda::current_stream(static_cast<c10::DeviceIndex>(device)));
  }
  if (devices.empty()) {
    pending.wait();
  }
}

/// Runs `wait`, and remembers if it throws, so that a failure is reported once.
template <typename Wait>
void reporting_once(const Wait& wait) {
  try {
    wait();
  } catch (const c10::Error&) {
    for (Pass& pass : passes) {
      pass.has_thrown = true;
    }
    throw;
  }
}

}  // namespace

void Pending::wait_for(c10::ArrayRef<at::Tensor> tensors, std::optional<c10::Stream> stream) const {
  for (const at::Tensor& tensor : tensors) {
    if (tensor.defined() && !tensor.has_storage()) {
      // The memory of a sparse tensor is not known.
      stream ? wait(*stream) : hold_current_streams(*this);
    }
    const Extent memory = memory_of(tensor);
    if (!core::is_claimed(memory.start)) {
      continue;
    }
    hold(tensor, memory, stream);
    if (const std::string tag = paused_tag_of(memory); !tag.empty()) {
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
  passes.push_back({wake(tags), {}, {}});
  ++open_passes;
  dispatch::start_watching();
}

void exit_overlap() {
  TORCH_CHECK(!passes.empty(), "tms: cannot exit an overlap: this thread has not entered one");
  const Pass pass = std::move(passes.back());
  passes.pop_back();
  --open_passes;
  dispatch::stop_watching();
  core::set_order({pass.order.data(), pass.order.size()});
  if (!pass.has_thrown) {
    hold_current_streams(pass.pending);
  }
}

void overlap::before_use(const at::Tensor& tensor) {
  const Extent memory = memory_of(tensor);
  if (open_passes == 0 || !core::is_claimed(memory.start)) {
    return;
  }
  for (Pass& pass : passes) {
    if (pass.seen.insert(memory).second) {
      pass.order.push_back({memory.start, memory.len});
    }
  }
  reporting_once([&] {
    hold(tensor, memory, std::nullopt);
    if (!paused_tag_of(memory).empty()) {
      // If a resume has failed, its failure is the cause.
      before_any_use();
    }
  });
}

void overlap::before_any_use() {
  reporting_once([] {
    for (const Pass& pass : passes) {
      hold_current_streams(pass.pending);
    }
  });
}

}  // namespace tms
