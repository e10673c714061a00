#include "offload/loans.h"

#include <ATen/autocast_mode.h>

#include <algorithm>

#include "access/seal.h"
#include "base/python.h"
#include "cuda/support.h"

namespace tms {

void Loans::add(c10::StorageImpl& storage, access::Access access) {
  const bool is_written = access == access::Access::Write;
  for (Borrowed& known : weights_) {
    if (&known.impl() == &storage) {
      known.is_written |= is_written;
      return;
    }
  }
  if (std::shared_ptr<WeightSet> set = set_of(storage)) {
    c10::Storage owner(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(&storage));
    weights_.push_back({std::move(owner), std::move(set), is_written});
  }
}

void Loans::take(std::string_view op) {
  lock_sets();
  for (const Borrowed& weight : weights_) {
    TORCH_CHECK(!weight.is_written, "tms: ", op,
                " would write to a weight that is offloaded in tag \"", weight.set->tag,
                "\", and such weights are read-only. To change them, remove the offload first. To "
                "train some parameters, freeze the others before you offload");
    TORCH_CHECK(op.find("c10d") >= op.find("::"), "tms: ", op,
                " would go on using a weight that is offloaded in tag \"", weight.set->tag,
                "\" after it returns. Give it a clone");
  }
  for (Loan& loan : loans_) {
    // A loan may wait for a resume, which may be queued behind a call that needs the GIL.
    python::without_gil([&] { open(loan); });
  }
  // Autocast would keep a converted copy of each weight until its scope ends.
  did_autocast_cache_ = at::autocast::is_autocast_cache_enabled();
  at::autocast::set_autocast_cache_enabled(false);
}

void Loans::refuse(const std::string& message) {
  lock_sets();
  is_refused_ = true;
  for (const Borrowed& weight : weights_) {
    access::seal(weight.impl(), message);
  }
}

Loans::~Loans() {
  if (did_autocast_cache_) {
    at::autocast::set_autocast_cache_enabled(*did_autocast_cache_);
  }
  for (const Borrowed& borrowed : weights_) {
    const Weight* weight = Weight::of(borrowed.impl());
    if (weight != nullptr && is_refused_) {
      access::seal(borrowed.impl(), borrowed.set->sealed_message());
      access::set_sealed(borrowed.impl(), !weight->stream);
    }
    if (weight != nullptr && borrowed.is_opened) {
      point(borrowed.impl(), weight->home, std::nullopt);
    }
  }
  for (const Loan& loan : loans_) {
    try {
      if (loan.acquired > 0) {
        loan.set->core->release(loan.acquired, loan.stream);
      }
    } catch (const rust::Error& error) {
      core::warn_of_misuse(error.what());
    }
  }
}

/// All threads lock sets in the order of their addresses.
void Loans::lock_sets() {
  if (!loans_.empty()) {
    return;
  }
  std::sort(weights_.begin(), weights_.end(),
            [](const Borrowed& a, const Borrowed& b) { return a.set < b.set; });
  for (const Borrowed& weight : weights_) {
    if (loans_.empty() || loans_.back().set != weight.set) {
      loans_.push_back({weight.set, weight.set->lock()});
    }
  }
  // An offload may have been removed while this thread waited for its lock.
  const auto is_whole = [](const Borrowed& weight) { return set_of(weight.impl()) != weight.set; };
  weights_.erase(std::remove_if(weights_.begin(), weights_.end(), is_whole), weights_.end());
}

void Loans::open(Loan& loan) {
  if (loan.set->device.is_cuda()) {
    loan.stream = cuda::handle_of(cuda::current_stream(loan.set->device.index()));
  }
  c10::SmallVector<Borrowed*, 4> wanted;
  c10::SmallVector<std::size_t, 4> indices;
  for (Borrowed& borrowed : weights_) {
    // An op that is made of other ops has opened its weights already, but only for its own stream.
    if (const Weight* weight = Weight::of(borrowed.impl());
        borrowed.set == loan.set && weight->stream != loan.stream) {
      wanted.push_back(&borrowed);
      indices.push_back(weight->index);
    }
  }
  if (wanted.empty()) {
    return;
  }
  const rust::Vec<std::size_t> addresses = checked(
      [&] { return loan.set->core->acquire({indices.data(), indices.size()}, loan.stream); });
  loan.acquired = wanted.size();
  for (std::size_t index = 0; index < wanted.size(); ++index) {
    if (!Weight::of(wanted[index]->impl())->stream) {
      point(wanted[index]->impl(), addresses[index], loan.stream);
      wanted[index]->is_opened = true;
    }
  }
}

}  // namespace tms
