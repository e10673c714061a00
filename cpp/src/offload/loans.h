/// Lending offloaded weights to one op.
///
/// The op keeps its own arguments. So what autograd saves is the weight itself, which is lent again
/// when the backward pass reads it. What an op writes to a weight is stored when the op returns.
#pragma once

#include <c10/util/SmallVector.h>

#include "access/arguments.h"
#include "offload/casts.h"

namespace tms {

/// The weights stay open, and their sets locked, until this is destroyed.
class Loans : Scoped {
 public:
  Loans() = default;
  ~Loans();

  void add(c10::StorageImpl& storage, access::Access access);

  /// Opens the weights for the op of this name, or throws. If the op's arguments select rows of a
  /// weight, only those may be loaded.
  void take(std::string_view op, c10::ArrayRef<const c10::IValue> arguments = {});

  /// Seals the weights with `message`, also those that an outer op has opened.
  void refuse(const std::string& message);

 private:
  struct Borrowed {
    c10::Storage storage;
    std::shared_ptr<WeightSet> set;
    bool is_written;
    /// It is in more than one of the op's arguments.
    bool is_repeated = false;
    /// This op has opened it, rather than an op that this one is a part of.
    bool is_opened = false;
    /// The contents of a cast.
    c10::DataPtr memory = {};

    [[nodiscard]] c10::StorageImpl& impl() const { return *storage.unsafeGetStorageImpl(); }
  };

  struct Loan {
    std::shared_ptr<WeightSet> set;
    std::unique_lock<std::recursive_mutex> lock;
    std::size_t stream = 0;
    std::size_t acquired = 0;
    /// No pause may come between a write and its storing.
    std::optional<rust::Box<core::Hold>> hold = std::nullopt;
  };

  void lock_sets();
  static void open_cast(Borrowed& borrowed, const Cast& cast, const Loan& loan);
  void open(Loan& loan, const core::Selection& selection);
  [[nodiscard]] core::Selection selection_for(const Loan& loan, std::string_view op,
                                              c10::ArrayRef<const c10::IValue> arguments) const;
  static void store(const Borrowed& borrowed);

  c10::SmallVector<Borrowed, 2> weights_;
  c10::SmallVector<Loan, 1> loans_;
  std::optional<CastCollector> casts_;
  std::optional<bool> did_autocast_cache_;
  bool is_refused_ = false;
};

}  // namespace tms
