#include "access/storages.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <optional>
#include <set>

#include "access/methods.h"
#include "access/observer.h"
#include "access/seal.h"
#include "storage.h"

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

  /// Null if the block is unseen, or if its storage is gone.
  [[nodiscard]] c10::StorageImpl* live() const {
    return storage && !storage->expired() ? storage->_unsafe_get_target() : nullptr;
  }

  void seal(const std::string& message) {
    if (c10::StorageImpl* target = live(); target != nullptr && !std::exchange(is_sealed, true)) {
      std::exchange(has_message, true) ? set_sealed(*target, true) : access::seal(*target, message);
    }
  }

  void open() {
    if (c10::StorageImpl* target = live(); target != nullptr && std::exchange(is_sealed, false)) {
      set_sealed(*target, false);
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
    for (const core::Span range : closed.ranges) {
      const core::Span* span = closed.spans.data();
      const core::Span* last = span + closed.spans.size();
      auto entry = entries_.lower_bound(range.start);
      while (entry != entries_.end() && entry->first < range.start + range.len) {
        auto& [start, it] = *entry;
        c10::StorageImpl* storage = it.live();
        if (it.storage && (storage == nullptr || raw_address(*storage) != start)) {
          entry = erase(entry);
          continue;
        }
        while (span != last && span->start + span->len <= start) {
          ++span;
        }
        if (span != last && span->start < start + it.len) {
          it.seal(message);
          has_unseen |= storage == nullptr || has_numpy_view(*storage);
          if (std::exchange(it.is_worth_a_search, false)) {
            is_search_requested = true;
          }
        } else {
          it.open();
        }
        ++entry;
      }
    }
    has_unseen ? void(with_unseen_.insert(tag)) : void(with_unseen_.erase(tag));
    is_any_unseen_paused = !with_unseen_.empty();
  }

 private:
  using Entries = std::multimap<std::size_t, Entry>;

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

  Entries entries_;
  std::map<c10::StorageImpl*, WeakStorage> resized_;
  std::size_t next_sweep_ = 0;
  std::set<std::string> with_unseen_;
  std::optional<MethodHooks> hooks_;
};

void reseal_entry(Entry& entry, c10::StorageImpl& storage) {
  const std::string tag = paused_tag_of({raw_address(storage), storage.nbytes()});
  tag.empty() ? entry.open() : entry.seal(paused_message(tag));
}

class SwitchListener final : public core::Listener {
 public:
  void reseal(const std::string& tag) const noexcept override { access::reseal(tag); }
  void expect_arrivals() const noexcept override { observe_inputs(); }
};

[[gnu::constructor]] void listen_to_switches() { core::set_listener(*new SwitchListener); }

}  // namespace

void expect_storage(std::size_t start, std::size_t len, Requester requester) {
  observe_outputs();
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

std::string paused_message(const std::string& tag) {
  return c10::str("tms: this tensor is in tag \"", tag,
                  "\", which is paused; resume it first, with ", "tms.resume(\"", tag, "\")");
}

}  // namespace tms::access
