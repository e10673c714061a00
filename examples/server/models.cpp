#include "models.h"

#include <c10/core/GradMode.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <regex>

#include "refusal.h"
#include "tensors.h"

using nlohmann::json;

namespace {

void append_tensors(const c10::IValue& result, json& outputs) {
  if (result.isTensor()) {
    outputs.push_back(json_from(result.toTensor()));
  } else if (result.isTuple() || result.isList()) {
    for (const c10::IValue& part :
         result.isTuple() ? result.toTupleRef().elements().asArrayRef() : result.toListRef()) {
      append_tensors(part, outputs);
    }
  } else {
    throw Refusal(500, "the model returned a " + result.tagKind() + ", not tensors");
  }
}

std::string message_of(const std::exception& error) {
  const auto* own = dynamic_cast<const c10::Error*>(&error);
  return own != nullptr ? own->what_without_backtrace() : error.what();
}

/// TorchScript puts the cause after its traceback.
std::string last_line(std::string text) {
  text.erase(text.find_last_not_of('\n') + 1);
  return text.substr(text.rfind('\n') + 1);
}

}  // namespace

Models::Models(const std::filesystem::path& folder, c10::Device device, tms::Residency residency,
               tms::Seconds timeout, std::size_t threads)
    : device_(device), residency_(std::move(residency)), timeout_(timeout) {
  for (const std::filesystem::path& path : std::filesystem::directory_iterator(folder)) {
    const bool is_package = path.extension() == ".pt2";
    if (!is_package && path.extension() != ".pt") {
      continue;
    }
    const std::string name = path.stem();
    TORCH_CHECK(std::regex_match(name, std::regex("[\\w.-]+")), "cannot load ", path,
                ": a model's name may have only letters, digits, '_', '.' and '-'");
    TORCH_CHECK(models_.count(name) == 0, folder, " has both ", name, ".pt and ", name, ".pt2");
    try {
      {
        const tms::Region region(name, tms::Backup::Auto, std::nullopt, device);
        models_[name] =
            is_package ? load_package(path, device, threads) : load_torchscript(path, device);
      }
      tms::pause(name);
      residency_.add(name);
    } catch (const std::exception& error) {
      TORCH_CHECK(false, "cannot load ", path, ": ", message_of(error));
    }
  }
  TORCH_CHECK(!models_.empty(), "there is no NAME.pt2 or NAME.pt in ", folder);
}

json Models::infer(const std::string& name, const json& inputs) {
  Model& model = find(name);
  if (!model.limits.is_null() && inputs.size() != model.limits.size()) {
    throw Refusal(400,
                  c10::str(name, " takes ", model.limits.size(), " inputs, not ", inputs.size()));
  }
  // Each thread keeps to one stream, because every pair of them gets a cuBLAS workspace.
  const c10::impl::VirtualGuardImpl backend(device_.type());
  thread_local const auto stream =
      device_.is_cuda() ? std::optional(backend.getStreamFromGlobalPool(device_)) : std::nullopt;
  const c10::OptionalStreamGuard on_stream(stream);
  std::vector<at::Tensor> arguments = tensors_from(inputs, model.limits);
  for (at::Tensor& argument : arguments) {
    argument = argument.to(device_);
  }

  const tms::Lease lease = residency_.use(name, timeout_);
  const c10::NoGradGuard no_gradients;
  c10::IValue result;
  try {
    result = model.forward(arguments);
  } catch (const std::exception& error) {
    const std::string cause = last_line(message_of(error));
    throw Refusal(cause.find("out of memory") == std::string::npos ? 422 : 503,
                  "the model failed on these inputs: " + cause);
  }
  // Still under the lease: an output may be a view of a weight.
  json outputs = json::array();
  append_tensors(result, outputs);
  return outputs;
}

void Models::pause(const std::string& name) {
  find(name);
  try {
    tms::pause(name);
  } catch (const tms::LeasedError& error) {
    throw Refusal(409, name + " is serving a request");
  }
}

/// Not `tms::resume`, which knows nothing of the budget.
void Models::resume(const std::string& name) {
  find(name);
  residency_.use(name, timeout_).release();
}

std::vector<std::string> Models::names() const {
  std::vector<std::string> names;
  names.reserve(models_.size());
  for (const auto& [name, model] : models_) {
    names.push_back(name);
  }
  return names;
}

Model& Models::find(const std::string& name) {
  const auto found = models_.find(name);
  if (found == models_.end()) {
    throw Refusal(404, "there is no model " + name + "; there are " + c10::Join(", ", names()));
  }
  return found->second;
}
