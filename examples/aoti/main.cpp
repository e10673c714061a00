/// Pauses and resumes an AOTInductor package that compile.py has made.

#include <tms/tms.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/csrc/jit/serialization/pickle.h>

#include <fstream>
#include <iostream>

namespace {

using Tensors = std::unordered_map<std::string, at::Tensor>;

Tensors load(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  TORCH_CHECK(file, "cannot read ", path);
  const std::vector<char> bytes(std::istreambuf_iterator<char>(file), {});
  Tensors tensors;
  for (const auto& entry : torch::jit::pickle_load(bytes).toGenericDict()) {
    tensors[entry.key().toStringRef()] = entry.value().toTensor();
  }
  return tensors;
}

void run(const std::string& folder) {
  Tensors example = load(folder + "/example.pt");
  const c10::Device device = example["input"].device();
  Tensors weights;
  {
    const tms::Region region("model", tms::Backup::Auto, std::nullopt, device);
    weights = load(folder + "/weights.pt");
  }
  torch::inductor::AOTIModelPackageLoader model(folder + "/model.pt2");
  // With user_managed, the package points at our tensors rather than copying them.
  model.load_constants(weights, /*use_inactive=*/false, /*check_full_update=*/true,
                       /*user_managed=*/true);

  const at::Tensor before = model.run({example["input"]}).at(0);
  TORCH_CHECK(before.allclose(example["output"], 1e-2, 1e-2), "the package differs from the model");
  std::cout << "paused " << (tms::pause("model").bytes >> 20) << " MiB on " << device << '\n';
  tms::resume("model");
  TORCH_CHECK(model.run({example["input"]}).at(0).equal(before), "the output has changed");
  std::cout << "resumed, with the same output\n";

  for (auto& [name, weight] : weights) {
    weight.zero_();
  }
  TORCH_CHECK(!model.run({example["input"]}).at(0).any().item<bool>(), "the package has a copy");
}

}  // namespace

int main(int count, char** arguments) try {
  TORCH_CHECK(count == 2, "usage: aoti FOLDER");
  run(arguments[1]);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
