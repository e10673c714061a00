#include "access/observer.h"

#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/record_function.h>

#include <exception>

#include "access/arguments.h"
#include "access/graphs.h"
#include "access/seal.h"
#include "access/storages.h"
#include "base/python.h"
#include "base/storage.h"
#include "cuda/support.h"
#include "offload/loans.h"
#include "overlap/overlap.h"

namespace tms::access {

std::atomic<int> refused_ops{0};

namespace {

/// One global callback, which is registered while `is_needed`.
struct Callback {
  bool (*is_needed)();
  at::RecordFunctionCallback (*make)();
  std::atomic<at::CallbackHandle> handle{at::INVALID_CALLBACK_HANDLE};
  std::atomic<int> demands{0};

  void start() {
    const std::scoped_lock lock(mutex());
    if (handle == at::INVALID_CALLBACK_HANDLE) {
      handle = at::addGlobalCallback(make().scopes({at::RecordScope::FUNCTION}));
    }
  }

  void stop_if_idle() {
    if (!is_needed()) {
      const std::scoped_lock lock(mutex());
      if (handle != at::INVALID_CALLBACK_HANDLE && !is_needed()) {
        at::removeCallback(handle.exchange(at::INVALID_CALLBACK_HANDLE));
      }
    }
  }
};

/// Why the op that this thread is in must fail.
thread_local const std::exception_ptr* refusal = nullptr;

/// Calls `visit` with each storage behind `tensor` that is in a tag.
template <typename Visit>
void for_each_storage(const at::Tensor& tensor, const Visit& visit) {
  if (c10::StorageImpl* storage = storage_of(tensor)) {
    if (core::is_claimed(raw_address(*storage))) {
      visit(*storage);
    }
  } else if (tensor.key_set().has_any(c10::DispatchKeySet(c10::DispatchKey::Sparse))) {
    if (const auto* sparse = dynamic_cast<at::SparseTensorImpl*>(tensor.unsafeGetTensorImpl())) {
      for_each_storage(sparse->indices(), visit);
      for_each_storage(sparse->values(), visit);
    }
  } else if (tensor.key_set().has_any(c10::DispatchKeySet(c10::DispatchKey::SparseCsr))) {
    if (const auto* sparse = dynamic_cast<at::SparseCsrTensorImpl*>(tensor.unsafeGetTensorImpl())) {
      for_each_storage(sparse->compressed_indices(), visit);
      for_each_storage(sparse->plain_indices(), visit);
      for_each_storage(sparse->values(), visit);
    }
  }
}

template <typename Visit>
void for_each_storage(const c10::IValue& value, const Visit& visit) {
  if (value.isTensor()) {
    for_each_storage(value.toTensor(), visit);
  } else if (value.isList()) {
    for (const c10::IValue& element : value.toListRef()) {
      for_each_storage(element, visit);
    }
  }
}

/// What one op holds until it returns.
class Use final : public at::ObserverContext {
 public:
  Use() = default;
  Use(const Use&) = delete;
  Use& operator=(const Use&) = delete;

  ~Use() override {
    if (error_) {
      refusal = outer_;
      --refused_ops;
    }
  }

  /// Call this while the exception is being handled.
  void refuse(const std::exception& error) {
    const auto* own = dynamic_cast<const c10::Error*>(&error);
    loans.refuse(own != nullptr ? own->what_without_backtrace() : error.what());
    error_ = std::current_exception();
    outer_ = std::exchange(refusal, &error_);
    ++refused_ops;
  }

  Loans loans;

 private:
  std::exception_ptr error_;
  const std::exception_ptr* outer_ = nullptr;
};

std::unique_ptr<at::ObserverContext> before_op(const at::RecordFunction& op);
void after_op(const at::RecordFunction& op, at::ObserverContext* /*context*/);

bool are_outputs_needed();

at::RecordFunctionCallback for_inputs() {
  return at::RecordFunctionCallback(before_op).needsInputs(true);
}

at::RecordFunctionCallback for_outputs() {
  return at::RecordFunctionCallback(nullptr, after_op).needsOutputs(true);
}

Callback inputs{&are_inputs_needed, &for_inputs};
Callback outputs{&are_outputs_needed, &for_outputs};

Callback& callback_for(Observed what) { return what == Observed::Inputs ? inputs : outputs; }

bool are_outputs_needed() { return outputs.demands > 0 || core::are_any_regions_open(); }

std::unique_ptr<at::ObserverContext> before_op(const at::RecordFunction& op) {
  inputs.stop_if_idle();
  const c10::ArrayRef<const c10::IValue> stack = op.inputs();
  // The stack of a boxed call may have other values beneath the arguments.
  const std::size_t first = stack.size() - std::min(stack.size(), op.num_inputs());
  Arguments arguments(op);
  std::unique_ptr<Use> use;
  const auto own_use = [&]() -> Use& { return *(use ? use : use = std::make_unique<Use>()); };
  try {
    for (std::size_t index = 0; first + index < stack.size(); ++index) {
      // An object, such as packed quantized weights, hides the memory that it has.
      if (stack[first + index].isObject() && arguments.access(index) != Access::None) {
        overlap::before_any_use();
      }
      for_each_storage(stack[first + index], [&](c10::StorageImpl& storage) {
        if (const Access access = arguments.access(index); access != Access::None) {
          if (is_offloaded(storage)) {
            own_use().loans.add(storage, access);
          }
          before_use(storage);
        }
      });
    }
    if (use) {
      use->loans.take(op.name(), stack.slice(first));
      CastCollector::observe(op.name(), stack.slice(first));
    }
  } catch (const std::exception& error) {
    own_use().refuse(error);
  }
  return use;
}

void after_op(const at::RecordFunction& op, at::ObserverContext* /*context*/) {
  const std::vector<c10::IValue>& stack = op.outputs();
  const auto count = static_cast<std::ptrdiff_t>(std::min(stack.size(), op.num_outputs()));
  std::for_each(stack.end() - count, stack.end(),
                [](const c10::IValue& output) { for_each_storage(output, note_storage); });
  outputs.stop_if_idle();
}

void wait_for_arrival(c10::StorageImpl& storage, std::optional<c10::Stream> stream) {
  const c10::Device device = storage.device();
  if (device.is_cuda() && !stream) {
    stream = cuda::current_stream(device.index());
  }
  // A stream that is being captured cannot wait for work outside its graph, so the caller waits.
  const bool is_queued = device.is_cuda() && stream && stream->device_type() == c10::kCUDA &&
                         !cuda::is_capturing(*stream);
  checked([&] {
    core::wait_for_span({start_of(storage), storage.nbytes()},
                        is_queued ? stream->device_index() : kCpu,
                        is_queued ? cuda::handle_of(*stream) : 0);
  });
}

}  // namespace

void add_demand(Observed what) {
  ++callback_for(what).demands;
  callback_for(what).start();
}

void drop_demand(Observed what) { --callback_for(what).demands; }

void observe_inputs() { inputs.start(); }

void observe_outputs() { outputs.start(); }

bool are_outputs_observed() { return outputs.handle != at::INVALID_CALLBACK_HANDLE; }

bool are_inputs_needed() {
  return inputs.demands > 0 || has_unseen_paused() || core::is_any_arriving();
}

void before_use(c10::StorageImpl& storage, std::optional<c10::Stream> stream) {
  overlap::note_use(storage);
  GraphUses::note(storage);
  // An offload waits for its resume, or refuses, when it lends a weight.
  if (is_offloaded(storage)) {
    return;
  }
  overlap::reporting_once([&] {
    if (core::is_any_arriving()) {
      // The resume may be queued behind a call that needs the GIL.
      python::without_gil([&] { wait_for_arrival(storage, stream); });
    }
    // A resume opens its storages a moment after their data has arrived.
    if (is_sealed(storage) || has_unseen_paused()) {
      reseal(storage);
    }
    if (is_sealed(storage)) {
      // If the resume of this thread's pass has failed, that failure is the cause.
      overlap::before_any_use();
    }
  });
}

void throw_own_refusal() {
  if (refusal != nullptr) {
    std::rethrow_exception(*refusal);
  }
}

}  // namespace tms::access
