/// Lending offloaded weights to each op that reads them, through a dispatcher fallback.
///
/// The key is above autograd's, and the op keeps its own arguments. So what autograd saves is the
/// weight itself, which is lent again when the backward pass reads it.

#include <ATen/autocast_mode.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <algorithm>

#include "cuda/support.h"
#include "dispatch.h"
#include "offload/weight.h"
#include "storage.h"

namespace tms {
namespace {

using Storages = c10::SmallVector<c10::Storage, 4>;

Weight* weight_of(const c10::Storage& storage) {
  return Weight::of(*storage.unsafeGetStorageImpl());
}

/// Opens storages of one set for the length of an op.
class Loan : Scoped {
 public:
  Loan(std::shared_ptr<WeightSet> set, const Storages& storages)
      : set_(std::move(set)), lock_(set_->lock()) {
    if (set_->device.is_cuda()) {
      stream_ = cuda::handle_of(cuda::current_stream(set_->device.index()));
    }
    Storages wanted;
    c10::SmallVector<std::size_t, 4> indices;
    for (const c10::Storage& storage : storages) {
      // An op that is made of other ops has opened its weights already, but only for its own
      // stream.
      const Weight* weight = weight_of(storage);
      if (weight != nullptr && weight->set == set_ && weight->stream != stream_) {
        wanted.push_back(storage);
        indices.push_back(weight->index);
      }
    }
    if (wanted.empty()) {
      return;
    }
    const rust::Vec<std::size_t> addresses =
        checked([&] { return set_->core->acquire({indices.data(), indices.size()}, stream_); });
    acquired_ = wanted.size();
    for (std::size_t index = 0; index < wanted.size(); ++index) {
      if (!weight_of(wanted[index])->stream) {
        open(*wanted[index].unsafeGetStorageImpl(), addresses[index], stream_);
        opened_.push_back(wanted[index]);
      }
    }
  }

  ~Loan() {
    try {
      end();
    } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): the op's own error is reported.
    }
  }

  void end() {
    for (const c10::Storage& storage : std::exchange(opened_, {})) {
      seal(*storage.unsafeGetStorageImpl());
    }
    if (const std::size_t count = std::exchange(acquired_, 0); count > 0) {
      checked([&] { set_->core->release(count, stream_); });
    }
  }

 private:
  std::shared_ptr<WeightSet> set_;
  std::unique_lock<std::recursive_mutex> lock_;
  std::size_t stream_ = 0;
  std::size_t acquired_ = 0;
  Storages opened_;
};

void refuse_if_unsafe(const c10::OperatorHandle& op, dispatch::Access access,
                      const WeightSet& set) {
  const std::string& name = op.operator_name().name;
  TORCH_CHECK(access != dispatch::Access::Write, "tms: ", name,
              " would write to a weight that is offloaded in tag \"", set.tag,
              "\", and such weights are read-only. To change them, remove the offload first. To "
              "train some parameters, freeze the others before you offload");
  TORCH_CHECK(name.find("c10d") >= name.find("::"), "tms: ", name,
              " would go on using a weight that is offloaded in tag \"", set.tag,
              "\" after it returns. Give it a clone");
}

/// Adds the offloaded storages in the argument at `index` that the op reads.
void collect(const c10::OperatorHandle& op, std::size_t index, const c10::IValue& argument,
             Storages& storages) {
  if (argument.isList()) {
    for (const c10::IValue& element : argument.toListRef()) {
      collect(op, index, element, storages);
    }
    return;
  }
  c10::StorageImpl* storage = argument.isTensor() ? storage_of(argument.toTensor()) : nullptr;
  const Weight* weight = storage != nullptr ? Weight::of(*storage) : nullptr;
  const dispatch::Access access =
      weight != nullptr ? dispatch::access_of(op, index) : dispatch::Access::None;
  if (access == dispatch::Access::None) {
    return;
  }
  refuse_if_unsafe(op, access, *weight->set);
  const auto is_same = [&](const c10::Storage& known) {
    return known.unsafeGetStorageImpl() == storage;
  };
  if (std::none_of(storages.begin(), storages.end(), is_same)) {
    storages.push_back(argument.toTensor().storage());
  }
}

/// Takes a loan from each set that is above `after` in memory, so that all threads lock in one
/// order.
template <typename Run>
void with_loans(const Storages& storages, const WeightSet* after, const Run& run) {
  const std::shared_ptr<WeightSet>* next = nullptr;
  for (const c10::Storage& storage : storages) {
    const Weight* weight = weight_of(storage);
    if (weight != nullptr && address(weight->set.get()) > address(after) &&
        (next == nullptr || weight->set < *next)) {
      next = &weight->set;
    }
  }
  if (next == nullptr) {
    run();
    return;
  }
  const WeightSet* set = next->get();
  Loan loan(*next, storages);
  with_loans(storages, set, run);
  loan.end();
}

void lend_and_run(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
  Storages storages;
  // The ops of tms itself read a weight from its backup.
  if (op.operator_name().getNamespace() != "tms") {
    const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
    for (std::size_t index = 0; index < arguments.size(); ++index) {
      collect(op, index, arguments[index], storages);
    }
  }
  // Autocast would keep a converted copy of each weight until its scope ends.
  const bool caches = at::autocast::is_autocast_cache_enabled();
  const auto restore =
      c10::make_scope_exit([&] { at::autocast::set_autocast_cache_enabled(caches); });
  at::autocast::set_autocast_cache_enabled(caches && storages.empty());
  const c10::DispatchKeySet below(c10::DispatchKeySet::FULL_AFTER, kOffloadKey);
  with_loans(storages, nullptr, [&] { op.redispatchBoxed(keys & below, stack); });
}

}  // namespace

TORCH_LIBRARY_IMPL(_, TESTING_ONLY_GenericWrapper, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&lend_and_run>());
}

}  // namespace tms
