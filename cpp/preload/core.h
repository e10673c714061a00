/// The core's functions, from src/ffi/preload.rs. They are looked up, never linked to.
#pragma once

#include <cstddef>

extern "C" {
const char* tms_core_error();
int tms_core_launch(bool* captures_all);
int tms_core_allocate(int device, std::size_t len, void** start);
bool tms_core_owns(const void* address);
int tms_core_free(void* start);
int tms_core_trim(int device);
int tms_core_share(int device, int peer);
int tms_core_switch(bool pauses, const char* tag);
int tms_core_enter();
int tms_core_leave();
bool tms_core_is_on();
int tms_core_set_on(bool is_on);
const char* tms_core_tag();
int tms_core_set_tag(const char* tag);
bool tms_core_has_backup(bool is_disk);
int tms_core_set_backup(bool is_disk, bool is_on);
bool tms_core_retains();
int tms_core_set_retains(bool retains);
int tms_core_set_disk_directory(const char* path);
int tms_core_set_margin(std::size_t margin);
}

/// The function of that name in `core`, a handle from `dlopen`.
#define TMS_CORE(core, name) \
  reinterpret_cast<decltype(&tms_core_##name)>(dlsym(core, "tms_core_" #name))
