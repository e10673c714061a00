#include "offload/loans.h"

#include <ATen/autocast_mode.h>

#include <algorithm>

#include "access/hold.h"
#include "access/seal.h"
#include "adopt/adopt.h"
#include "adopt/tag_allocator.h"
#include "base/python.h"
#include "cuda/support.h"
#include "offload/selection.h"

namespace tms {

void Loans::add(c10::StorageImpl& storage, access::Access access) {
  const bool is_written = access == access::Access::Write;
  for (Borrowed& known : weights_) {
    if (&known.impl() == &storage) {
      known.is_written |= is_written;
      known.is_repeated = true;
      return;
    }
  }
  if (std::shared_ptr<WeightSet> set = set_of(storage)) {
    c10::Storage owner(c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(&storage));
    weights_.push_back({std::move(owner), std::move(set), is_written});
  }
}

void Loans::take(std::string_view op, c10::ArrayRef<const c10::IValue> arguments) {
  lock_sets();
  if (loans_.empty()) {
    return;
  }
  for (const Borrowed& weight : weights_) {
    const Weight& own = *Weight::of(weight.impl());
    TORCH_CHECK(!weight.is_written || !own.stream || own.is_writable, "tms: ", op,
                " would write to a weight that is offloaded in tag \"", weight.set->tag,
                "\", inside an op whose schema says that it only reads the weight");
    TORCH_CHECK(op.find("c10d") >= op.find("::"), "tms: ", op,
                " would go on using a weight that is offloaded in tag \"", weight.set->tag,
                "\" after it returns. Give it a clone");
  }
  for (Loan& loan : loans_) {
    if (loan.set->device.is_cuda()) {
      loan.stream = cuda::handle_of(cuda::current_stream(loan.set->device.index()));
    }
    // An op that is made of other ops has opened its weights already, but only for its own stream.
    const auto is_ready = [&](const Borrowed& weight) {
      return weight.set != loan.set || Weight::of(weight.impl())->stream == loan.stream;
    };
    if (!std::all_of(weights_.begin(), weights_.end(), is_ready)) {
      const core::Selection selection = selection_for(loan, op, arguments);
      // A loan may wait for a resume, which may be queued behind a call that needs the GIL.
      python::without_gil([&] { open(loan, selection); });
    }
  }
  if (CastCollector::is_needed(op, loans_.front().set->device)) {
    casts_.emplace();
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
  casts_.reset();
  if (did_autocast_cache_) {
    at::autocast::set_autocast_cache_enabled(*did_autocast_cache_);
  }
  for (const Borrowed& borrowed : weights_) {
    if (borrowed.is_opened && borrowed.is_written && !is_refused_) {
      python::without_gil([&] { store(borrowed); });
    }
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

/// A cast that is written to can no longer be made again, so it keeps its memory.
void Loans::open_cast(Borrowed& borrowed, const Cast& cast, const Loan& loan) {
  TORCH_CHECK(is_current(cast),
              "tms: an offloaded weight was written to between a forward pass under autocast and "
              "its backward pass, which needs the old values");
  c10::DataPtr memory = repeat(cast);
  if (borrowed.is_written) {
    detach(borrowed.impl(), std::move(memory));
    return;
  }
  point(borrowed.impl(), address(memory.get()), loan.stream);
  borrowed.memory = std::move(memory);
  borrowed.is_opened = true;
}

core::Selection Loans::selection_for(const Loan& loan, std::string_view op,
                                     c10::ArrayRef<const c10::IValue> arguments) const {
  const auto is_written = [](const Borrowed& weight) { return weight.is_written; };
  auto selected = std::none_of(weights_.begin(), weights_.end(), is_written)
                      ? selection_of(op, arguments)
                      : std::nullopt;
  for (const Borrowed& borrowed : weights_) {
    const Weight& weight = *Weight::of(borrowed.impl());
    if (selected && selected->first == &borrowed.impl() && borrowed.set == loan.set &&
        !borrowed.is_repeated && !weight.cast && !weight.stream) {
      selected->second.weight = weight.index;
      return selected->second;
    }
  }
  return {};
}

void Loans::open(Loan& loan, const core::Selection& selection) {
  c10::SmallVector<Borrowed*, 4> wanted;
  c10::SmallVector<std::size_t, 4> indices;
  bool begins_write = false;
  for (Borrowed& borrowed : weights_) {
    if (borrowed.set != loan.set) {
      continue;
    }
    if (const Weight& weight = *Weight::of(borrowed.impl()); weight.cast) {
      if (!weight.stream) {
        open_cast(borrowed, *weight.cast, loan);
      }
    } else if (weight.stream != loan.stream) {
      wanted.push_back(&borrowed);
      indices.push_back(weight.index);
      begins_write |= borrowed.is_written && !weight.stream;
    }
  }
  if (wanted.empty()) {
    return;
  }
  const rust::Slice<const std::size_t> all(indices.data(), indices.size());
  if (begins_write) {
    loan.hold = access::hold({}, {loan.set->tag});
    checked([&] { loan.set->core->prepare_write(all); });
  }
  const auto addresses =
      checked([&] { return loan.set->core->acquire(all, selection, loan.stream); });
  loan.acquired = wanted.size();
  for (std::size_t index = 0; index < wanted.size(); ++index) {
    if (Weight& weight = *Weight::of(wanted[index]->impl()); !weight.stream) {
      point(wanted[index]->impl(), addresses[index], loan.stream);
      weight.is_writable = wanted[index]->is_written;
      wanted[index]->is_opened = true;
    }
  }
}

/// Torch ignores an error at the end of an op. So a weight that cannot be stored leaves the
/// offload.
void Loans::store(const Borrowed& borrowed) {
  c10::StorageImpl& storage = borrowed.impl();
  const WeightSet& set = *borrowed.set;
  Weight& weight = *Weight::of(storage);
  ++weight.writes;
  try {
    set.core->store(weight.index, raw_address(storage));
  } catch (const rust::Error& error) {
    std::string outcome = "The weight stays whole, beyond the budget";
    try {
      const at::Tensor copy = empty_in_tag(set.tag, set.device, storage.nbytes());
      allocator_for(set.device.type())
          .copy_data(copy.mutable_data_ptr(), storage.data(), storage.nbytes());
      if (set.device.is_cuda()) {
        cuda::synchronize(set.device.index());
      }
      detach(storage, copy.storage().set_data_ptr({nullptr, set.device}));
    } catch (const c10::Error&) {
      outcome = "The device has no room for the weight either, so it is lost";
    }
    core::warn_of_misuse(c10::str(error.what(), ". ", outcome));
  }
}

}  // namespace tms
