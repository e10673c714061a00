#include <torch/csrc/jit/serialization/import.h>

#include "model.h"

Model load_torchscript(const std::filesystem::path& path, c10::Device device) {
  torch::jit::ExtraFilesMap extra{{"limits.json", "null"}};
  torch::jit::Module module = torch::jit::load(path, device, extra);
  module.eval();
  return {[module](const std::vector<at::Tensor>& inputs) mutable {
            return module.forward({inputs.begin(), inputs.end()});
          },
          nlohmann::json::parse(extra["limits.json"])};
}
