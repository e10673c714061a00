#include <tms/c_api.h>

#include <mutex>

#include "cuda/support.h"
#include "regions/callbacks.h"

namespace {

thread_local std::string last_error;
thread_local bool was_out_of_memory = false;

template <typename Call>
void without_throwing(const Call& call) noexcept {
  try {
    call();
  } catch (const c10::Error& error) {
    last_error = error.what_without_backtrace();
    was_out_of_memory = dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr;
  } catch (const std::exception& error) {
    last_error = error.what();
    was_out_of_memory = false;
  }
}

}  // namespace

void* tms_malloc_or_throw(size_t size, int device, CUstream_st* stream) {
  return size == 0 ? nullptr
                   : tms::cuda::allocate_raw(size, device, stream, __builtin_return_address(0));
}

void* tms_malloc(size_t size, int device, CUstream_st* stream) {
  void* data = nullptr;
  const void* caller = __builtin_return_address(0);
  if (size > 0) {
    without_throwing([&] { data = tms::cuda::allocate_raw(size, device, stream, caller); });
  }
  return data;
}

void tms_free(void* data, size_t /*size*/, int /*device*/, CUstream_st* /*stream*/) {
  without_throwing([&] { tms::cuda::free_raw(data); });
}

void tms_record_stream(void* data, CUstream_st* stream) {
  without_throwing([&] {
    tms::checked([&] {
      tms::core::record_stream(tms::address(data), tms::cuda::start(), tms::address(stream));
    });
  });
}

void tms_empty_cache() { without_throwing(tms::empty_cache); }

const char* tms_last_error(int* is_out_of_memory) {
  if (is_out_of_memory != nullptr) {
    *is_out_of_memory = was_out_of_memory ? 1 : 0;
  }
  return last_error.c_str();
}

void tms_set_out_of_memory_callback(int (*callback)(const char*, size_t, int, size_t)) {
  static auto* const current = new tms::Subscription;
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  *current = tms::subscribe(callback);
}
