/// Every C function of release 0.1.0. Callers reach them through ctypes and dlsym too, so their
/// types cannot change at all. This program only has to compile and link.

#include <tms/c_api.h>
#include <tms/preload.h>

typedef struct CUstream_st* Stream;
typedef int (*Callback)(const char*, size_t, int, size_t);

#define FUNCTION(Result, name, ...) Result (*const released_##name)(__VA_ARGS__) = name

FUNCTION(void*, tms_malloc, size_t, int, Stream);
FUNCTION(void*, tms_malloc_or_throw, size_t, int, Stream);
FUNCTION(void, tms_free, void*, size_t, int, Stream);
FUNCTION(void, tms_record_stream, void*, Stream);
FUNCTION(void, tms_empty_cache, void);
FUNCTION(const char*, tms_last_error, int*);
FUNCTION(void, tms_set_out_of_memory_callback, Callback);

FUNCTION(int, tms_region_enter, void);
FUNCTION(int, tms_region_leave, void);
FUNCTION(int, tms_pause, const char*);
FUNCTION(int, tms_resume, const char*);
FUNCTION(const char*, tms_preload_error, void);
FUNCTION(bool, tms_get_interesting_region, void);
FUNCTION(int, tms_set_interesting_region, bool);
FUNCTION(const char*, tms_get_current_tag, void);
FUNCTION(int, tms_set_current_tag, const char*);
FUNCTION(bool, tms_get_enable_cpu_backup, void);
FUNCTION(int, tms_set_enable_cpu_backup, bool);
FUNCTION(bool, tms_get_enable_disk_backup, void);
FUNCTION(int, tms_set_enable_disk_backup, bool);
FUNCTION(const char*, tms_get_cpu_backup_backend, void);
FUNCTION(int, tms_set_cpu_backup_backend, const char*);
FUNCTION(bool, tms_get_retain_cpu_backup, void);
FUNCTION(int, tms_set_retain_cpu_backup, bool);
FUNCTION(int, tms_set_disk_backup_dir, const char*);
FUNCTION(int, set_memory_margin_bytes, size_t);

int main(void) { return 0; }
