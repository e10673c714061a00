#include <caffe2/serialize/inline_container.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include "model.h"

namespace {

using caffe2::serialize::PyTorchStreamReader;
using nlohmann::json;
using torch::inductor::AOTIModelPackageLoader;
using Weights = std::unordered_map<std::string, at::Tensor>;

constexpr const char* kWeightsIndex = "data/aotinductor/model/weights_config.json";
constexpr const char* kAdvice = "; compile it with compile_package in package.py";

std::vector<char> read(PyTorchStreamReader& archive, const std::string& name) {
  std::vector<char> bytes(archive.getRecordSize(name));
  archive.getRecord(name, bytes.data(), bytes.size());
  return bytes;
}

/// Compiled code checks no input, and reads out of bounds if it gets one that it was not made for.
json limits_from(const std::string& text) {
  json limits = json::parse(text, nullptr, /*allow_exceptions=*/false);
  TORCH_CHECK(limits.is_array(), "it has no limits for its inputs", kAdvice);
  for (const json& input : limits) {
    for (const char* key : {"dtype", "min_shape", "max_shape", "size_names"}) {
      TORCH_CHECK(input.contains(key), "the limits of an input lack \"", key, '"', kAdvice);
    }
    const bool may_index = input["dtype"] == "int32" || input["dtype"] == "int64";
    TORCH_CHECK(!may_index || (input.contains("min") && input.contains("max")),
                R"(the limits of an integer input need a "min" and a "max")");
  }
  return limits;
}

/// Each weight is a view of a file in the archive. Tied weights share a file.
Weights read_weights(PyTorchStreamReader& archive, const std::vector<std::string>& names,
                     c10::Device device) {
  using Sizes = std::vector<std::int64_t>;
  using View = std::tuple<std::string, Sizes, Sizes, std::int64_t>;
  const json index = json::parse(read(archive, kWeightsIndex));
  Weights files;
  Weights weights;
  for (const std::string& name : names) {
    TORCH_CHECK(index.contains(name), "it lacks the weight ", name);
    const auto [file, shape, strides, offset] = index[name].get<View>();
    at::Tensor& whole = files[file];
    if (!whole.defined()) {
      whole = torch::jit::pickle_load(read(archive, "data/weights/" + file)).toTensor().detach();
      TORCH_CHECK(whole.device().type() == device.type(), name, " is on ", whole.device());
      whole = whole.to(device);
    }
    weights[name] = whole.as_strided(shape, strides, offset);
  }
  return weights;
}

}  // namespace

Model load_package(const std::filesystem::path& path, c10::Device device, std::size_t threads) {
  PyTorchStreamReader archive(path);
  TORCH_CHECK(archive.hasRecord(kWeightsIndex),
              "it is not an AOTInductor package with its weights outside its code", kAdvice);
  auto metadata = AOTIModelPackageLoader::load_metadata_from_package(path, "model");
  TORCH_CHECK(metadata["AOTI_DEVICE_KEY"] == c10::DeviceTypeName(device.type(), true),
              "it was compiled for ", metadata["AOTI_DEVICE_KEY"], ", not ", device);
  json limits = limits_from(metadata["limits"]);

  // Each thread has a runner, because torch never wakes a thread that waits for one that fails.
  const auto package = std::make_shared<AOTIModelPackageLoader>(
      path, "model", /*run_single_threaded=*/false, /*num_runners=*/threads, device.index());
  Weights weights = read_weights(archive, package->get_constant_fqns(), device);
  // With user_managed, the package keeps these tensors rather than copying them out of the tag.
  package->load_constants(weights, /*use_inactive=*/false, /*check_full_update=*/true,
                          /*user_managed=*/true);
  return {[package](const std::vector<at::Tensor>& inputs) { return package->run(inputs); },
          std::move(limits)};
}
