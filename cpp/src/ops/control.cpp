#include "base/internals.h"
#include "checkpoint/load.h"
#include "copy/copy.h"
#include "cuda/support.h"
#include "ops/define.h"
#include "regions/scopes.h"
#include "switching/switching.h"

namespace tms::ops {
namespace {

using ReportTuple = std::tuple<std::int64_t, std::int64_t, double>;
using HeldPending = c10::intrusive_ptr<Held<Pending>>;
using HeldPin = c10::intrusive_ptr<Held<Pin>>;

ReportTuple tuple(const Report& report) {
  return {report.bytes, report.bytes_copied, report.seconds};
}

void define_scopes(torch::Library& library) {
  const std::string region =
      R"((str tag="default", str? backup=None, bool? retain=None, Device? device=None) -> ())";
  define(library, "region_enter" + region,
         [](Name tag, MaybeName backup, std::optional<bool> retain, MaybeDevice device) {
           enter_region(tag, policy_for(tag, parse_backup(backup), retain_of(retain)), device);
         });
  define(library, "outside_enter() -> ()", [] { enter_outside(); });
  define(library, "region_exit() -> ()", [] { exit_region(); });
  define(library, "current_regions() -> int[]", [] { return current_regions(); });
  define(library, "join_regions(int[] ids) -> ()", [](c10::IntArrayRef ids) { join_regions(ids); });
  define(library, "capture_all" + region,
         [](Name tag, MaybeName backup, std::optional<bool> retain, MaybeDevice device) {
           capture_all(tag, parse_backup(backup), retain_of(retain), device);
         });
  define(library, "stop_capture() -> ()", [] { stop_capture(); });
  define(
      library,
      R"(graph_enter(str tag="cuda_graph", str? backup=None, int[2] pool=0, bool? retain=None) -> ())",
      [](Name tag, MaybeName backup, c10::IntArrayRef pool, std::optional<bool> retain) {
        enter_graph_region(tag, policy_for(tag, parse_backup(backup), retain_of(retain)),
                           {pool.at(0), pool.at(1)});
      });
  define(library, "graph_exit() -> ()", [] { cuda::exit_graph_region(); });
  define(library, "guard_enter() -> ()", [] { enter_guard(); });
  define(library, "guard_exit() -> ()", [] { exit_guard(); });
  define(library, "overlap_enter(str[] tags) -> ()", [](NameList tags) { enter_overlap(tags); });
  define(library, "overlap_exit() -> ()", [] { exit_overlap(); });
}

void define_switches(torch::Library& library) {
  define(library, "pause(str? tag=None) -> int",
         [](MaybeName tag) { return pause(one_or_all(tag)).bytes; });
  define(library, "resume(str? tag=None) -> int",
         [](MaybeName tag) { return resume(one_or_all(tag)).bytes; });
  define(library, "swap(str pause, str resume) -> int",
         [](Name out, Name in) { return swap(Tags(out), Tags(in)).bytes; });
  define(library, "pause_tags(str[] tags, int? nbytes=None) -> (int, int, float)",
         [](NameList tags, std::optional<std::int64_t> nbytes) {
           return tuple(nbytes ? pause_at_least(*nbytes, tags) : pause(tags));
         });
  define(library, "resume_tags(str[] tags) -> (int, int, float)",
         [](NameList tags) { return tuple(resume(tags)); });
  define(library, "swap_tags(str[] pause, str[] resume) -> (int, int, float)",
         [](NameList out, NameList in) { return tuple(swap(Tags(out), Tags(in))); });
  define(library, "empty_cache() -> ()", [] { empty_cache(); });
  define(library, "remove(str tag) -> ()", [](Name tag) { tms::remove(tag); });

  library.class_<Held<Pending>>("Pending");
  const std::string pending = "__torch__.torch.classes.tms.Pending";
  define(library, "resume_async(str[] tags) -> " + pending,
         [](NameList tags) { return HeldPending::make(resume_async(tags)); });
  define(library, "swap_async(str[] pause, str[] resume) -> " + pending,
         [](NameList out, NameList in) { return HeldPending::make(swap_async(out, in)); });
  // It saves no block that starts at one of `unsaved`, and with null it saves nothing at all.
  define(library, "_start_pause(str[] tags, int[]? unsaved) -> " + pending,
         [](NameList tags, const std::optional<std::vector<std::int64_t>>& unsaved) {
           Switch request{named_or_all(tags)};
           for (const std::int64_t block : unsaved.value_or(std::vector<std::int64_t>{0})) {
             request.discarded.push_back({static_cast<std::size_t>(block), unsaved ? 1 : SIZE_MAX});
           }
           return HeldPending::make(start(request));
         });
  define(library, "wake(str[] tags) -> " + pending,
         [](NameList tags) { return HeldPending::make(wake(tags)); });
  define(library, "wait_for(" + pending + " pending, Tensor[] tensors, Stream? stream=None) -> ()",
         [](const HeldPending& held, at::TensorList tensors, MaybeStream stream) {
           held->handle.wait_for(tensors, stream);
         });
  define(library, "is_done(" + pending + " pending) -> bool",
         [](const HeldPending& held) { return held->handle.done(); });
  define(library, "_outstanding(" + pending + " pending) -> int",
         [](const HeldPending& held) { return Internals::outstanding(held->handle); });
  define(library, "_cancel(" + pending + " pending) -> ()",
         [](const HeldPending& held) { Internals::cancel(held->handle); });
  define(
      library,
      "_overwrite_async(str tag, Tensor[] sources, Tensor[] targets, bool preloads) -> " + pending,
      [](Name tag, at::TensorList sources, at::TensorList targets, bool preloads) {
        return HeldPending::make(overwrite_async(tag, sources, targets, preloads));
      });
  take_views_as_they_are(library, "_overwrite_async");
  define(library, "wait(" + pending + " pending) -> (int, int, float)",
         [](const HeldPending& held) { return tuple(held->handle.wait()); });
  define(library, "wait_stream(" + pending + " pending, Stream stream) -> ()",
         [](const HeldPending& held, c10::Stream stream) { held->handle.wait(stream); });
  define(
      library, "_notify_resumed(" + pending + " pending, int token) -> ()",
      [](const HeldPending& held, std::int64_t token) { Internals::notify(held->handle, token); });
}

void define_settings(torch::Library& library) {
  define(library, "set_limit(str tag, int? bytes) -> ()",
         [](Name tag, std::optional<std::int64_t> limit) { set_limit(tag, limit); });
  define(library, "configure(str? disk_backup_dir=None, str? packing=None) -> ()",
         [](MaybeName directory, MaybeName packing) {
           if (packing) {
             set_packing(*packing);
           }
           if (directory) {
             set_disk_backup_dir(*directory);
           }
         });
}

void define_tensor_ops(torch::Library& library) {
  define(library, "tag_of(Tensor tensor) -> str?",
         [](const at::Tensor& tensor) { return tag_of(tensor); });
  define(library, "adopt(Tensor[] tensors, str tag, str? backup=None, bool? retain=None) -> ()",
         [](at::TensorList tensors, Name tag, MaybeName backup, std::optional<bool> retain) {
           adopt(tensors, tag, parse_backup(backup), retain_of(retain));
         });
  define(library, "keep(Tensor[] tensors) -> ()", [](at::TensorList tensors) { keep(tensors); });
  define(library, "set_order(Tensor[] tensors) -> ()",
         [](at::TensorList tensors) { set_order(tensors); });
  define(library, "read_backup(Tensor tensor) -> Tensor",
         [](const at::Tensor& tensor) { return read_backup(tensor); });
  define(library, "read_backup_into(Tensor tensor, Tensor out) -> ()",
         [](const at::Tensor& tensor, const at::Tensor& out) { read_backup(tensor, out); });
  define(library, "copy_state(Dict(str, Tensor) source, Dict(str, Tensor) target) -> ()",
         [](const TensorDict& source, const TensorDict& target) {
           copy_state(named(source), named(target));
         });
  define(library, "_check_copy(Dict(str, Tensor) source, Dict(str, Tensor) target) -> ()",
         [](const TensorDict& source, const TensorDict& target) {
           copy_state(named(source), named(target), /*is_dry_run=*/true);
         });
  define(library,
         "coverage(Dict(str, Tensor) tensors) -> (Dict(str, int), Dict(str, int), Dict(str, int))",
         [](const TensorDict& tensors) {
           const Coverage found = coverage(named(tensors));
           return std::tuple(figures(found.tags), figures(found.untagged),
                             figures(found.discarded));
         });

  library.class_<Held<Pin>>("Pin");
  const std::string handle = "__torch__.torch.classes.tms.Pin";
  define(library, "pin(Tensor tensor) -> " + handle,
         [](const at::Tensor& tensor) { return HeldPin::make(pin(tensor)); });
  define(library, "unpin(" + handle + " pin) -> ()",
         [](const HeldPin& held) { held->handle.unpin(); });

  for (const char* name : {"tag_of", "adopt", "keep", "read_backup", "read_backup_into", "pin",
                           "set_order", "wait_for"}) {
    take_views_as_they_are(library, name);
  }
}

}  // namespace

TORCH_LIBRARY(tms, library) {
  define_scopes(library);
  define_switches(library);
  define_settings(library);
  define_tensor_ops(library);
}

}  // namespace tms::ops
