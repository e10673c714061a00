#include "access/storages.h"

#include <c10/core/impl/COW.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <memory_resource>
#include <optional>
#include <set>
#include <vector>

#include "access/methods.h"
#include "access/observer.h"
#include "access/seal.h"
#include "base/storage.h"
#include "regions/callbacks.h"

namespace tms::access {
namespace {

/// Taking a strong reference may need the GIL, so the table never does. A weak one keeps the
/// object, but not its memory.
using WeakStorage = c10::weak_intrusive_ptr<c10::StorageImpl>;

WeakStorage weak(c10::StorageImpl& storage) {
  auto borrowed = c10::intrusive_ptr<c10::StorageImpl>::reclaim(&storage);
  WeakStorage reference(borrowed);
  borrowed.release();
  return reference;
}

struct Entry {
  std::size_t len;
  /// Empty while the block is unseen.
  std::optional<WeakStorage> storage = std::nullopt;
  bool is_worth_a_search = false;
  bool is_sealed = false;
  bool has_message = false;
  /// Torch may have made other storages over this one's memory, with no op.
  bool may_have_aliases = false;

  /// Null if the block is unseen, or if its storage is gone.
  [[nodiscard]] c10::StorageImpl* live() const {
    return storage && !storage->expired() ? storage->_unsafe_get_target() : nullptr;
  }

  void prefetch() const {
    const auto* bytes =
        reinterpret_cast<const char*>(storage ? storage->_unsafe_get_target() : nullptr);
    for (std::size_t offset = 0; bytes != nullptr && offset < sizeof(c10::StorageImpl);
         offset += 32) {
      __builtin_prefetch(bytes + offset, /*rw=*/1);
    }
  }

  void seal(const std::string& message) {
    if (c10::StorageImpl* target = live(); target != nullptr && !std::exchange(is_sealed, true)) {
      may_have_aliases |= has_numpy_view(*target) ||
                          c10::impl::cow::is_cow_data_ptr(target->_mutable_data_ptr_no_checks());
      std::exchange(has_message, true) ? set_sealed(*target, true) : access::seal(*target, message);
    }
  }

  void open() {
    if (std::exchange(is_sealed, false) && live() != nullptr) {
      set_sealed(*live(), false);
    }
  }
};

std::atomic<bool> is_any_unseen_paused{false};
std::atomic<bool> is_search_requested{false};

/// Each method needs `mutex()`.
class Table {
 public:
  /// Never destroyed: tensors outlive static objects.
  static Table& get() {
    static auto* const table = new Table;
    return *table;
  }

  Entry& add(std::size_t start, std::size_t len) {
    if (!hooks_) {
      hooks_.emplace();
    }
    return entries_.emplace(start, Entry{len})->second;
  }

  /// The storage's entry, and whether that is for a second storage over some block's memory.
  std::pair<Entry&, bool> note(c10::StorageImpl& storage) {
    const std::size_t start = raw_address(storage);
    Entry* vacant = nullptr;
    for (auto [entry, end] = entries_.equal_range(start); entry != end; ++entry) {
      const c10::StorageImpl* known = entry->second.live();
      if (known == &storage) {
        return {entry->second, false};
      }
      vacant = known == nullptr ? &entry->second : vacant;
    }
    const bool is_alias = vacant == nullptr || vacant->storage;
    Entry& entry = vacant != nullptr ? *vacant : add(start, storage.nbytes());
    entry = {entry.len, weak(storage)};
    return {entry, is_alias};
  }

  void forget(std::size_t start) {
    auto entry = entries_.lower_bound(start);
    for (std::size_t end = start + 1; entry != entries_.end() && entry->first < end;) {
      end = entry->first == start ? std::max(end, start + entry->second.len) : end;
      entry = erase(entry);
    }
    if (entries_.empty()) {
      hooks_.reset();
    }
  }

  void reseal(const std::string& tag) {
    follow_resized();
    const core::Closed closed = core::closed(text(tag));
    const std::string message = paused_message(tag);
    bool has_unseen = false;
    std::vector<std::pair<Entries::iterator, bool>> decisions;
    for (const core::Span range : closed.ranges) {
      const core::Span* span = closed.spans.data();
      const core::Span* last = span + closed.spans.size();
      auto entry = entries_.lower_bound(range.start);
      const auto end = entries_.lower_bound(range.start + range.len);
      while (entry != end) {
        const auto& [start, block] = *entry;
        while (span != last && span->start + span->len <= start) {
          ++span;
        }
        const bool is_closed = span != last && span->start < start + block.len;
        decisions.emplace_back(entry++, is_closed);
      }
    }
    for (std::size_t index = 0; index < decisions.size(); ++index) {
      // Each storage is a cache miss, and these can overlap.
      if (index + kLookahead < decisions.size()) {
        decisions[index + kLookahead].first->second.prefetch();
      }
      has_unseen |= update(decisions[index].first, decisions[index].second, message);
    }
    has_unseen ? void(with_unseen_.insert(tag)) : void(with_unseen_.erase(tag));
    is_any_unseen_paused = !with_unseen_.empty();
  }

 private:
  using Entries = std::pmr::multimap<std::size_t, Entry>;

  static constexpr std::size_t kLookahead = 16;

  /// Seals or opens an entry, or drops it if its storage is gone or has moved. It returns whether
  /// the entry is closed and may have storages that are not sealed.
  bool update(Entries::iterator entry, bool is_closed, const std::string& message) {
    auto& [start, block] = *entry;
    if (block.storage && block.is_sealed != is_closed) {
      c10::StorageImpl* storage = block.live();
      if (storage == nullptr || raw_address(*storage) != start) {
        erase(entry);
        return false;
      }
      is_closed ? block.seal(message) : block.open();
    }
    if (is_closed && std::exchange(block.is_worth_a_search, false)) {
      is_search_requested = true;
    }
    return is_closed && (!block.storage || block.may_have_aliases);
  }

  /// A storage that outlives its block is being resized or moved, with no op to show its next
  /// block.
  Entries::iterator erase(Entries::iterator entry) {
    entry->second.open();
    if (c10::StorageImpl* storage = entry->second.live()) {
      resized_.try_emplace(storage, weak(*storage));
    }
    const auto next = entries_.erase(entry);
    if (resized_.size() > next_sweep_) {
      drop_resized([](const WeakStorage& storage) { return storage.expired(); });
    }
    return next;
  }

  /// Notes those that are in a tag again, and goes on following those that have no memory.
  void follow_resized() {
    drop_resized([&](const WeakStorage& storage) {
      c10::StorageImpl& target = *storage._unsafe_get_target();
      if (!storage.expired() && is_in_heap(target)) {
        note(target);
      }
      return storage.expired() || raw_address(target) != 0;
    });
  }

  template <typename IsDone>
  void drop_resized(const IsDone& is_done) {
    for (auto entry = resized_.begin(); entry != resized_.end();) {
      entry = is_done(entry->second) ? resized_.erase(entry) : std::next(entry);
    }
    next_sweep_ = 2 * resized_.size() + 64;
  }

  /// The entries lie side by side, so that a pause walks through them quickly.
  std::pmr::unsynchronized_pool_resource pool_;
  Entries entries_{&pool_};
  std::map<c10::StorageImpl*, WeakStorage> resized_;
  std::size_t next_sweep_ = 0;
  std::set<std::string> with_unseen_;
  std::optional<MethodHooks> hooks_;
};

void reseal_entry(Entry& entry, c10::StorageImpl& storage) {
  if (const std::string tag = paused_tag_of({raw_address(storage), storage.nbytes()});
      !tag.empty()) {
    entry.seal(paused_message(tag));
  } else if (entry.is_sealed && !core::tag_of(raw_address(storage)).empty()) {
    // A forked child knows no tag of its parent's, and must leave their seals in place.
    entry.open();
  }
}

class CoreListener final : public core::Listener {
 public:
  [[nodiscard]] bool rescue(const std::string& tag, std::int16_t device,
                            std::size_t len) const noexcept override {
    return tms::rescue({tag, device_at(device), len});
  }
  void reseal(const std::string& tag) const noexcept override { access::reseal(tag); }
  void expect_arrivals() const noexcept override { observe_inputs(); }
};

[[gnu::constructor]] void listen_to_core() {
  static const auto* const listener = new CoreListener;
  core::set_listener(*listener);
}

}  // namespace

void expect_storage(std::size_t start, std::size_t len, Requester requester) {
  // A region that the preload shim has opened shows only now.
  if (!are_outputs_observed()) {
    observe_outputs();
  }
  const std::scoped_lock lock(mutex());
  Table::get().add(start, len).is_worth_a_search = requester == Requester::Torch;
}

void note_storage(c10::StorageImpl& storage) {
  if (is_in_heap(storage)) {
    const std::scoped_lock lock(mutex());
    const auto [entry, is_alias] = Table::get().note(storage);
    if (is_alias || has_unseen_paused()) {
      reseal_entry(entry, storage);
    }
  }
}

void note_export(c10::StorageImpl& storage) {
  if (is_in_heap(storage)) {
    const std::scoped_lock lock(mutex());
    Table::get().note(storage).first.may_have_aliases = true;
  }
}

void forget_storages(std::size_t start) {
  const std::scoped_lock lock(mutex());
  Table::get().forget(start);
}

void reseal(const std::string& tag) {
  std::unique_lock lock(mutex());
  Table::get().reseal(tag);
  lock.unlock();
  if (has_unseen_paused()) {
    observe_inputs();
  }
}

void reseal(c10::StorageImpl& storage) {
  if (is_in_heap(storage)) {
    const std::scoped_lock lock(mutex());
    reseal_entry(Table::get().note(storage).first, storage);
  }
}

bool has_unseen_paused() { return is_any_unseen_paused.load(std::memory_order_relaxed); }

bool take_search_request() { return is_search_requested.exchange(false); }

std::string paused_message(const std::string& tag, const char* subject) {
  return c10::str("tms: ", subject, " in tag \"", tag,
                  "\", which is paused; resume it first, with ", "tms.resume(\"", tag, "\")");
}

}  // namespace tms::access
