/// torch.ops.tms: the public header again, for Python and TorchScript. A name that begins with an
/// underscore is the Python package's own.
#pragma once

#include <tms/tms.h>
#include <torch/custom_class.h>
#include <torch/library.h>

#include "base/bridge.h"

namespace tms::ops {

using Name = const std::string&;
using NameList = const std::vector<std::string>&;
using MaybeName = const std::optional<std::string>&;
using MaybeDevice = std::optional<c10::Device>;
using MaybeStream = std::optional<c10::Stream>;
using Figures = c10::Dict<std::string, std::int64_t>;

template <typename Handle>
struct Held : torch::CustomClassHolder {
  explicit Held(Handle handle) : handle(std::move(handle)) {}
  Handle handle;
};

using FigureList = std::vector<std::pair<std::string, std::int64_t>>;

inline Figures figures(const FigureList& entries) {
  Figures result;
  for (const auto& [name, value] : entries) {
    result.insert(name, value);
  }
  return result;
}

inline Figures figures(const rust::Vec<core::Figure>& entries) {
  Figures result;
  for (const core::Figure& entry : entries) {
    result.insert(std::string(entry.name), entry.value);
  }
  return result;
}

using TensorDict = c10::Dict<std::string, at::Tensor>;

inline NamedTensors named(const TensorDict& tensors) {
  NamedTensors entries;
  for (const auto& entry : tensors) {
    entries.emplace_back(entry.key(), entry.value());
  }
  return entries;
}

inline std::optional<Retain> retain_of(std::optional<bool> retain) {
  return retain ? std::optional(Retain{*retain}) : std::nullopt;
}

inline Tags one_or_all(MaybeName tag) { return tag ? Tags(*tag) : Tags(); }

/// Fake tensors trace through the Meta kernel. Having none that works makes torch.compile break
/// its graph, which is the only way to keep Inductor from moving other work across the op.
inline void refuse_tracing(const c10::OperatorHandle& op, torch::jit::Stack* /*stack*/) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, op.operator_name().name,
                              " acts on real memory, and cannot be traced into a graph");
}

enum class MetaTensors : std::uint8_t { Refused, Accepted };

/// Defines an op that TorchScript neither drops nor moves.
template <typename Kernel>
void define(torch::Library& library, const std::string& schema, Kernel kernel,
            MetaTensors meta = MetaTensors::Refused) {
  const std::string name = schema.substr(0, schema.find('('));
  library.def(torch::schema(schema.c_str(), c10::AliasAnalysisKind::CONSERVATIVE));
  library.impl(name.c_str(), c10::DispatchKey::CompositeExplicitAutograd, std::move(kernel));
  if (meta == MetaTensors::Refused) {
    library.impl(name.c_str(), c10::DispatchKey::Meta,
                 torch::CppFunction::makeFromBoxedFunction<&refuse_tracing>());
  }
}

/// Otherwise torch would hand the op a copy of a conjugate or negated view, made by reading it.
inline void take_views_as_they_are(torch::Library& library, const char* op) {
  using Key = c10::DispatchKey;
  for (const Key key : {Key::Conjugate, Key::Negative, Key::Autograd}) {
    library.impl(op, key, torch::CppFunction::makeFallthrough());
  }
}

}  // namespace tms::ops
