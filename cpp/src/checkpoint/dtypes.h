/// The dtypes that torch and the safetensors format share.
#pragma once

#include <c10/core/ScalarType.h>

#include <algorithm>
#include <array>
#include <string_view>

namespace tms {

struct Dtype {
  std::string_view name;
  c10::ScalarType type;
  /// How many of the format's elements make one of torch's, along the last dimension.
  std::size_t packing = 1;
};

constexpr std::array<Dtype, 20> kDtypes{{
    {"BOOL", c10::kBool},
    {"F4", c10::kFloat4_e2m1fn_x2, 2},
    {"U8", c10::kByte},
    {"I8", c10::kChar},
    {"F8_E5M2", c10::kFloat8_e5m2},
    {"F8_E4M3", c10::kFloat8_e4m3fn},
    {"F8_E8M0", c10::kFloat8_e8m0fnu},
    {"F8_E4M3FNUZ", c10::kFloat8_e4m3fnuz},
    {"F8_E5M2FNUZ", c10::kFloat8_e5m2fnuz},
    {"I16", c10::kShort},
    {"U16", c10::kUInt16},
    {"F16", c10::kHalf},
    {"BF16", c10::kBFloat16},
    {"I32", c10::kInt},
    {"U32", c10::kUInt32},
    {"F32", c10::kFloat},
    {"C64", c10::kComplexFloat},
    {"F64", c10::kDouble},
    {"I64", c10::kLong},
    {"U64", c10::kUInt64},
}};

/// Null if no shared dtype has this `value` in its `field`.
template <typename Field>
const Dtype* find_dtype(Field Dtype::* field, Field value) {
  const auto* found = std::find_if(kDtypes.begin(), kDtypes.end(),
                                   [&](const Dtype& dtype) { return dtype.*field == value; });
  return found != kDtypes.end() ? found : nullptr;
}

}  // namespace tms
