#include <strings.h>
#include <tms/preload.h>

#include <cstdlib>

#include "loading.h"

namespace {

using tms::preload::failure;

thread_local const char* chosen_backend = nullptr;

/// Null if tms cannot do its whole job here.
void* ready_core() {
  void* core = tms::preload::load_core();
  return core != nullptr && tms::preload::join_torch() ? core : nullptr;
}

/// The constant that `name` spells, or null.
const char* known_backend(const char* name) {
  if (name == nullptr || *name == '\0' || strcasecmp(name, "pinned") == 0) {
    return "pinned";
  }
  return strcasecmp(name, "mmap") == 0 ? "mmap" : nullptr;
}

}  // namespace

/// The core reads these. Launchers search this file for a name, to learn whether it is supported.
[[gnu::visibility("default")]] extern const char* const tms_preload_variables =
    "TMS_INIT_ENABLE TMS_INIT_ENABLE_CPU_BACKUP TMS_INIT_ENABLE_DISK_BACKUP "
    "TMS_INIT_ENABLE_MAPPED_BACKUP TMS_RETAIN_CPU_BACKUP TMS_DISK_BACKUP_DIR "
    "TMS_DISK_BACKUP_CHUNK_MB";

#define TMS_CALL(otherwise, name, ...) \
  void* core = ready_core();           \
  return core != nullptr ? TMS_CORE(core, name)(__VA_ARGS__) : (otherwise)
#define TMS_DO(...) TMS_CALL(tms::preload::kCannotLoad, __VA_ARGS__)

int tms_region_enter() { TMS_DO(enter); }
int tms_region_leave() { TMS_DO(leave); }
int tms_pause(const char* tag) { TMS_DO(switch, true, tag); }
int tms_resume(const char* tag) { TMS_DO(switch, false, tag); }

bool tms_get_interesting_region() { TMS_CALL(false, is_on); }
int tms_set_interesting_region(bool is_on) { TMS_DO(set_on, is_on); }
const char* tms_get_current_tag() { TMS_CALL("default", tag); }
int tms_set_current_tag(const char* tag) { TMS_DO(set_tag, tag); }
bool tms_get_enable_cpu_backup() { TMS_CALL(false, has_backup, false); }
int tms_set_enable_cpu_backup(bool is_on) { TMS_DO(set_backup, false, is_on); }
bool tms_get_enable_disk_backup() { TMS_CALL(false, has_backup, true); }
int tms_set_enable_disk_backup(bool is_on) { TMS_DO(set_backup, true, is_on); }

bool tms_get_retain_cpu_backup() { TMS_CALL(false, retains); }
int tms_set_retain_cpu_backup(bool retains) { TMS_DO(set_retains, retains); }
int tms_set_disk_backup_dir(const char* directory) { TMS_DO(set_disk_directory, directory); }
int set_memory_margin_bytes(size_t margin) { TMS_DO(set_margin, margin); }

const char* tms_get_cpu_backup_backend() {
  const char* chosen = chosen_backend != nullptr
                           ? chosen_backend
                           : known_backend(std::getenv("TMS_INIT_CPU_BACKUP_BACKEND"));
  return chosen != nullptr ? chosen : "pinned";
}

int tms_set_cpu_backup_backend(const char* backend) {
  if (known_backend(backend) == nullptr) {
    failure = R"(tms: a CPU backup's backend is "pinned" or "mmap")";
    return tms::preload::kInvalidValue;
  }
  chosen_backend = known_backend(backend);
  return tms::preload::kSuccess;
}

const char* tms_preload_error() {
  if (failure != nullptr) {
    return failure;
  }
  TMS_CALL(failure, error);
}
