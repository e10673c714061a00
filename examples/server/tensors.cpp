#include "tensors.h"

#include <ATen/ops/tensor.h>

#include <algorithm>
#include <limits>
#include <map>

#include "refusal.h"

namespace {

using nlohmann::json;

const std::map<std::string, at::ScalarType>& types() {
  static const std::map<std::string, at::ScalarType> all{
      {"bool", at::kBool},     {"int32", at::kInt},         {"int64", at::kLong},
      {"float16", at::kHalf},  {"bfloat16", at::kBFloat16}, {"float32", at::kFloat},
      {"float64", at::kDouble}};
  return all;
}

void require(bool condition, const std::string& cause) {
  if (!condition) {
    throw Refusal(400, cause);
  }
}

const json& field(const json& tensor, const std::string& name, json::value_t type) {
  const bool is_there = tensor.is_object() && tensor.contains(name) && tensor[name].type() == type;
  require(is_there, "\"" + name + "\" is missing, or is no " + json(type).type_name());
  return tensor[name];
}

bool is_integer(const json& value) {
  return value.is_number_unsigned() ? value.get<std::uint64_t>() <= INT64_MAX
                                    : value.is_number_integer();
}

std::vector<std::int64_t> shape_of(const json& shape, std::size_t count, const json& limits) {
  require(shape.size() <= 8, "\"shape\" has more than 8 dimensions");
  std::vector<std::int64_t> sizes;
  double product = 1;
  for (const json& size : shape) {
    require(is_integer(size) && size > 0, "\"shape\" must be positive integers");
    product *= static_cast<double>(sizes.emplace_back(size.get<std::int64_t>()));
  }
  require(product == static_cast<double>(count),
          c10::str("\"shape\" ", shape.dump(), " does not fit ", count, " values"));
  const auto most = limits.value("max_shape", sizes);
  require(std::equal(sizes.begin(), sizes.end(), most.begin(), most.end(), std::less_equal()),
          "\"shape\" must be within " + json(most).dump());
  const auto least = limits.value("min_shape", sizes);
  require(std::equal(sizes.begin(), sizes.end(), least.begin(), least.end(), std::greater_equal()),
          "\"shape\" must be at least " + json(least).dump());
  return sizes;
}

template <typename Number>
at::Tensor values_of(const json& data, const json& limits, Number least, Number most) {
  least = limits.value("min", least);
  most = limits.value("max", most);
  constexpr bool kIsInteger = std::is_integral_v<Number>;
  std::vector<Number> values;
  for (const json& given : data) {
    require(given.is_primitive(), "\"data\" must be flat");
    const json value = given.is_boolean() ? json(given.get<bool>() ? 1 : 0) : given;
    const bool is_number = kIsInteger ? is_integer(value) : value.is_number();
    if (!is_number || value.get<Number>() < least || value.get<Number>() > most) {
      throw Refusal(
          400, c10::str("\"data\"[", values.size(), "] must be ",
                        kIsInteger ? "an integer" : "a number", " from ", least, " to ", most));
    }
    values.push_back(value.get<Number>());
  }
  return at::tensor(values, c10::CppTypeToScalarType<Number>::value);
}

template <typename Number, typename Range = Number>
at::Tensor values_of(const json& data, const json& limits) {
  using Limits = std::numeric_limits<Range>;
  return values_of<Number>(data, limits, Limits::lowest(), Limits::max());
}

at::Tensor values_of(const json& data, const json& limits, at::ScalarType type) {
  switch (type) {
    case at::kBool:
      return values_of<std::int64_t, bool>(data, limits);
    case at::kInt:
      return values_of<std::int64_t, std::int32_t>(data, limits);
    case at::kLong:
      return values_of<std::int64_t>(data, limits);
    case at::kHalf:
      return values_of<double, at::Half>(data, limits);
    case at::kBFloat16:
      return values_of<double, at::BFloat16>(data, limits);
    case at::kFloat:
      return values_of<double, float>(data, limits);
    default:
      return values_of<double>(data, limits);
  }
}

template <typename Number>
json data_of(const at::Tensor& tensor) {
  const at::Tensor flat = tensor.cpu().to(c10::CppTypeToScalarType<Number>::value).contiguous();
  return c10::ArrayRef(flat.const_data_ptr<Number>(), flat.numel()).vec();
}

at::Tensor tensor_from(const json& tensor, const json& limits) {
  const auto name = field(tensor, "dtype", json::value_t::string).get<std::string>();
  const auto type = types().find(name);
  require(type != types().end(),
          "\"dtype\" must be bool, int32, int64, float16, bfloat16, float32 or float64");
  require(name == limits.value("dtype", name), "\"dtype\" must be " + limits.value("dtype", name));
  const json& data = field(tensor, "data", json::value_t::array);
  const auto shape = shape_of(field(tensor, "shape", json::value_t::array), data.size(), limits);
  return values_of(data, limits, type->second).to(type->second).view(shape);
}

}  // namespace

std::vector<at::Tensor> tensors_from(const json& tensors, const json& limits) {
  std::vector<at::Tensor> inputs;
  std::map<std::string, std::int64_t> named_sizes;
  for (const json& tensor : tensors) {
    const std::size_t index = inputs.size();
    const json own_limits = limits.is_null() ? json::object() : limits.at(index);
    const at::Tensor& input = inputs.emplace_back(tensor_from(tensor, own_limits));
    std::int64_t dim = 0;
    for (const json& name : own_limits.value("size_names", json::array())) {
      const std::int64_t size = named_sizes.try_emplace(name, input.size(dim)).first->second;
      require(input.size(dim) == size, c10::str("\"shape\"[", dim, "] of input ", index,
                                                " must be ", size, ", to match an earlier size"));
      ++dim;
    }
  }
  return inputs;
}

json json_from(const at::Tensor& tensor) {
  const auto is_own = [&](const auto& entry) { return entry.second == tensor.scalar_type(); };
  const auto type = std::find_if(types().begin(), types().end(), is_own);
  const bool is_real = tensor.is_floating_point();
  const char* widest = is_real ? "float64" : "int64";
  return {{"dtype", type != types().end() ? type->first : widest},
          {"shape", tensor.sizes().vec()},
          {"data", is_real ? data_of<double>(tensor) : data_of<std::int64_t>(tensor)}};
}
