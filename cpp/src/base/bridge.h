/// The core, in torch's terms: its devices, pointers and exceptions.
#pragma once

#include <c10/core/Device.h>
#include <c10/util/Exception.h>
#include <tms/tms.h>

#include <cstdint>
#include <stdexcept>
#include <string_view>
#include <vector>

#include "rust/cxx.h"
#include "tms/src/ffi/mod.rs.h"

namespace tms {

constexpr std::int16_t kCpu = -1;

inline std::int16_t index_of(c10::Device device) { return device.is_cpu() ? kCpu : device.index(); }

/// Runs `call`, which enters the core, and throws its failure as the fitting c10 error.
template <typename Call>
decltype(auto) checked(const Call& call) {
  try {
    return call();
  } catch (const rust::Error& error) {
    const core::Failure failure = core::last_failure();
    TORCH_CHECK_WITH(OutOfMemoryError, failure != core::Failure::OutOfMemory,
                     "tms: ", error.what());
    TORCH_CHECK_VALUE(failure != core::Failure::InvalidArgument, "tms: ", error.what());
    if (failure == core::Failure::Leased) {
      throw LeasedError(c10::str("tms: ", error.what()));
    }
    if (failure == core::Failure::Timeout) {
      throw TimeoutError(c10::str("tms: ", error.what()));
    }
    TORCH_CHECK(false, "tms: ", error.what());
  }
}

inline rust::Str text(std::string_view utf8) {
  try {
    return {utf8.empty() ? "" : utf8.data(), utf8.size()};
  } catch (const std::invalid_argument&) {
    TORCH_CHECK_VALUE(false, "tms: a tag or an option must be valid UTF-8");
  }
}

inline rust::Slice<const std::uint8_t> bytes(std::string_view any) {
  return {reinterpret_cast<const std::uint8_t*>(any.data()), any.size()};
}

/// Lends names to the core for the length of one call.
class Names {
 public:
  explicit Names(const std::vector<std::string>& names) {
    for (const std::string& name : names) {
      names_.push_back(text(name));
    }
  }

  [[nodiscard]] rust::Slice<const rust::Str> slice() const {
    return {names_.data(), names_.size()};
  }

 private:
  std::vector<rust::Str> names_;
};

inline std::int64_t count(std::size_t amount) { return static_cast<std::int64_t>(amount); }

inline std::size_t address(const void* pointer) { return reinterpret_cast<std::size_t>(pointer); }

inline void* pointer(std::size_t address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace tms
