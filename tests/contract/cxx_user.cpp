/// Every C++ name of release 0.1.0, used as its programs use it. No function's address is taken, so
/// a new overload passes unless it makes a call ambiguous. Only `main` runs.

#include <ATen/ops/ones.h>
#include <tms/c_api.h>
#include <tms/preload.h>
#include <tms/tms.h>

#include <type_traits>

using std::int64_t;
using std::optional;
using std::string;
using tms::Backup;
using tms::Retain;

// The namespace has a name, so that the linker must find everything that its functions call.
namespace contract {

/// Compiles if the argument has exactly the type `Expected`.
template <typename Expected, typename Actual>
void is(const Actual& /*value*/) {
  static_assert(std::is_same_v<Expected, Actual>);
}

// Enumerators.

template <auto... Enumerators>
constexpr bool count_from_zero() {
  int next = 0;
  return ((static_cast<int>(Enumerators) == next++) && ...);
}

static_assert(count_from_zero<Backup::None, Backup::Host, Backup::Disk, Backup::Mapped>());
static_assert(count_from_zero<Retain::No, Retain::Yes>());
static_assert(count_from_zero<tms::MayDiscard::No, tms::MayDiscard::Yes>());
static_assert(count_from_zero<tms::MemoryEvent::Kind::Allocate, tms::MemoryEvent::Kind::Free>());
static_assert(!count_from_zero<Backup::None, Backup::Disk>(), "the check can fail");

// Fields. A struct may gain more at its end.

template <typename Struct, std::size_t... Index, typename... Fields>
constexpr bool are_numbered(std::index_sequence<Index...> /*indices*/, Fields Struct::*... fields) {
  const Struct numbered{(Index + 1)...};
  return ((numbered.*fields == Index + 1 && Struct{}.*fields == 0) && ...);
}

/// Whether these numbers are the struct's first fields, in this order, and are zero by default.
template <typename Struct, typename... Fields>
constexpr bool come_first(Fields Struct::*... fields) {
  return are_numbered(std::index_sequence_for<Fields...>(), fields...);
}

template <typename Struct, typename... Fields>
constexpr bool are_first_counters(Fields Struct::*... fields) {
  return come_first(fields...) && (std::is_same_v<Fields, int64_t> && ...);
}

using R = tms::Report;
static_assert(come_first(&R::bytes, &R::bytes_copied, &R::seconds));
static_assert(are_first_counters(&R::bytes, &R::bytes_copied));
static_assert(std::is_same_v<decltype(R::seconds), double>);
static_assert(!come_first(&R::bytes_copied, &R::bytes), "the check can fail");

using S = tms::Stats;
static_assert(are_first_counters(&S::live_bytes, &S::resident_bytes, &S::paused_bytes,
                                 &S::host_bytes, &S::disk_bytes, &S::peak_live_bytes,
                                 &S::peak_resident_bytes, &S::efficiency_percent, &S::pauses,
                                 &S::allocations, &S::frees, &S::stitches, &S::stitch_microseconds,
                                 &S::stream_waits, &S::driver_calls));

using D = tms::DeviceStats;
static_assert(are_first_counters(&D::total_bytes, &D::free_bytes, &D::tms_bytes, &D::torch_bytes,
                                 &D::other_bytes));

using RS = tms::ResidencyStats;
static_assert(are_first_counters(&RS::resident_bytes, &RS::leases, &RS::waiting, &RS::hits,
                                 &RS::misses, &RS::resumes, &RS::evictions, &RS::spills));

/// No two fields of these structs have the same type, so the braces hold their order.
void use_structs(c10::Device device, void* address) {
  const tms::ResidencyOptions options{device, tms::Seconds(1), 1};
  is<optional<c10::Device>>(options.device);
  is<optional<tms::Seconds>>(options.idle_timeout);
  is<optional<int64_t>>(options.host_budget_bytes);

  const tms::LogEntry entry{10, 0.5, "message"};
  is<int>(entry.level);
  is<double>(entry.time);
  is<string>(entry.message);

  const tms::Shortage shortage{"tag", device, 1};
  is<string>(shortage.tag);
  is<c10::Device>(shortage.device);
  is<std::size_t>(shortage.bytes);

  const tms::MemoryEvent event{tms::MemoryEvent::Kind::Free, "tag", device, address, 1};
  is<tms::MemoryEvent::Kind>(event.kind);
  is<string>(event.tag);
  is<c10::Device>(event.device);
  is<void*>(event.address);
  is<std::size_t>(event.bytes);
}

// Classes.

template <typename... Types>
constexpr bool kAreValues =
    ((std::is_copy_constructible_v<Types> && std::is_copy_assignable_v<Types>) && ...);
template <typename... Types>
constexpr bool kHaveDefaults = (std::is_default_constructible_v<Types> && ...);

static_assert(kAreValues<tms::Tags, tms::Pending, tms::Lease, tms::Residency, tms::Pin>);
static_assert(kHaveDefaults<tms::Tags, tms::Pending, tms::Lease, tms::Pin, tms::ResidencyOptions>);
static_assert(std::is_base_of_v<tms::Scoped, tms::Region>);
static_assert(std::is_convertible_v<tms::TimeoutError*, c10::Error*>);
static_assert(std::is_convertible_v<tms::LeasedError*, c10::Error*>);
static_assert(std::is_same_v<tms::Seconds, std::chrono::duration<double>>);
static_assert(std::is_same_v<tms::Subscription, std::shared_ptr<void>>);

// Calls. Braces cannot pass through a template, so macros try each way to write a tag.

#define CALL_WITH_NAME(...)                                            \
  tms::capture_all(__VA_ARGS__);                                       \
  tms::adopt(tensor, __VA_ARGS__);                                     \
  is<bool>(tms::is_paused(__VA_ARGS__));                               \
  is<tms::Stats>(tms::stats(__VA_ARGS__));                             \
  tms::set_limit(__VA_ARGS__, 1);                                      \
  tms::start_trace(__VA_ARGS__);                                       \
  tms::set_disk_backup_dir(__VA_ARGS__);                               \
  tms::set_packing(__VA_ARGS__);                                       \
  is<tms::Region>(tms::Region(__VA_ARGS__, Backup::Host));             \
  is<tms::GraphRegion>(tms::GraphRegion(__VA_ARGS__, Backup::Host));   \
  is<tms::Lease>(residency.use(__VA_ARGS__));                          \
  is<tms::Lease>(residency.use(__VA_ARGS__, std::chrono::seconds(1))); \
  is<tms::Lease>(residency.request(__VA_ARGS__));                      \
  residency.prefetch(__VA_ARGS__);                                     \
  residency.add(__VA_ARGS__);                                          \
  residency.add(__VA_ARGS__, tms::MayDiscard::Yes)

void name_one_tag(const tms::Residency& residency, const at::Tensor& tensor, const char* pointer,
                  const string& text, std::string_view view) {
  CALL_WITH_NAME("a");
  CALL_WITH_NAME(pointer);
  CALL_WITH_NAME(text);
  CALL_WITH_NAME(text + "a");
  CALL_WITH_NAME(view);
  CALL_WITH_NAME({"a"});
  CALL_WITH_NAME({text});
  CALL_WITH_NAME({view});
  CALL_WITH_NAME({pointer, 1});
}

#define CALL_WITH_TAGS(...)                             \
  is<tms::Report>(tms::pause(__VA_ARGS__));             \
  is<tms::Report>(tms::resume(__VA_ARGS__));            \
  is<tms::Report>(tms::swap(__VA_ARGS__, __VA_ARGS__)); \
  is<tms::Pending>(tms::resume_async(__VA_ARGS__));     \
  tms::reset_peak_stats(__VA_ARGS__)

void name_several_tags(const string& text, std::string_view view, const tms::Tags& tags) {
  is<std::vector<string>>(tags.names());
  CALL_WITH_TAGS("a");
  CALL_WITH_TAGS(text);
  CALL_WITH_TAGS(view);
  CALL_WITH_TAGS(tags);
  CALL_WITH_TAGS(tags.names());
  CALL_WITH_TAGS({});
  CALL_WITH_TAGS({"a"});
  CALL_WITH_TAGS({"a", "b"});
  CALL_WITH_TAGS({text, "b", text});
}

void choose_tags(const at::Tensor& tensor, const std::vector<at::Tensor>& tensors) {
  const tms::Region named("a");
  const tms::Region retained("a", Backup::Host, Retain::Yes);
  const tms::Region on_type("a", Backup::Host, Retain::Yes, c10::kCUDA);
  const tms::Region on_device{"a", Backup::Host, Retain::Yes, tensor.device()};
  const tms::Region anywhere("a", Backup::Host, Retain::Yes, std::nullopt);
  const tms::Outside outside;
  const tms::GraphRegion graph;
  const tms::GraphRegion named_graph("a");
  const tms::GraphRegion graph_in_pool("a", Backup::Host, {0, 1});
  tms::capture_all("a", Backup::Host);
  tms::capture_all("a", Backup::Host, Retain::Yes);
  tms::capture_all("a", Backup::Host, Retain::Yes, c10::kCPU);
  tms::capture_all("a", Backup::Host, Retain::Yes, std::nullopt);
  tms::adopt(tensors, "a", Backup::Host);
  tms::adopt({tensor, tensor}, "a", Backup::Host, Retain::Yes);
  tms::keep(tensor);
  tms::keep(tensors);
  tms::keep({tensor, tensor});
}

void switch_tags(c10::Stream stream) {
  is<tms::Report>(tms::pause());
  is<tms::Report>(tms::resume());
  const tms::Pending pending = tms::resume_async();
  is<bool>(pending.done());
  is<tms::Report>(pending.wait());
  pending.wait(stream);
  tms::empty_cache();
}

void lease_tags(c10::Device device, const tms::ResidencyOptions& options, const tms::Lease& lease) {
  const tms::Residency residency(1);
  const tms::Residency on_device(1, device);
  const tms::Residency on_type(1, c10::kCPU);
  const tms::Residency with_options(1, options);
  const tms::Residency with_braces(1, {device, tms::Seconds(1), 1});
  is<tms::ResidencyStats>(residency.stats());
  residency.close();
  is<bool>(lease.wait());
  is<bool>(lease.wait(std::chrono::milliseconds(1)));
  lease.release();
}

void look(const at::Tensor& tensor) {
  is<std::vector<string>>(tms::tags());
  is<tms::Stats>(tms::stats());
  tms::reset_peak_stats();
  is<tms::DeviceStats>(tms::device_stats());
  is<tms::DeviceStats>(tms::device_stats(c10::kCUDA));
  is<tms::DeviceStats>(tms::device_stats(tensor.device()));
  is<optional<string>>(tms::tag_of(tensor));
  is<at::Tensor>(tms::read_backup(tensor));
  const tms::Guard guard;
  is<std::vector<tms::LogEntry>>(tms::take_log());
  tms::stop_trace();
}

void use_the_rest(const at::Tensor& tensor) {
  tms::set_limit("a", std::nullopt);
  is<tms::Subscription>(tms::on_out_of_memory([](const tms::Shortage&) { return false; }));
  is<tms::Subscription>(tms::observe([](const tms::MemoryEvent&) {}));
  tms::Pin pin = tms::pin(tensor);
  pin.unpin();
  // The C headers work from C++ too.
  tms_empty_cache();
  tms_pause(nullptr);
}

/// Whether a new tensor joins the tag "default", and has no backup.
bool has_the_default_policy() {
  const at::Tensor tensor = at::ones({1024});
  return tms::tag_of(tensor) == "default" && tms::pause().bytes_copied == 0 &&
         tms::resume().bytes == 4096;
}

}  // namespace contract

/// The compiler cannot see the values of default arguments. This needs a process with no GPU.
int main() {
  {
    const tms::Region region;
    if (!contract::has_the_default_policy()) {
      return 1;
    }
  }
  tms::capture_all();
  const bool is_default = contract::has_the_default_policy();
  tms::stop_capture();
  return is_default ? 0 : 1;
}
