/// A save in steps, between which Python can act on Ctrl-C.
#pragma once

#include <tms/tms.h>

#include <deque>
#include <map>

#include "base/bridge.h"

namespace tms {

/// It holds the tensors' tags. The file is deleted unless the last step has run.
class Saving {
 public:
  Saving(const NamedTensors& tensors, std::string_view path, Packed packed,
         const std::map<std::string, std::string>& metadata = {});

  /// Writes one buffer of data or finishes the file, and returns whether there is more to do.
  bool step();

 private:
  /// Queues the tensor's elements in row-major order, in parts that fit the buffer.
  void queue(const at::Tensor& tensor);

  rust::Box<core::Hold> hold_;
  std::optional<rust::Box<core::Writer>> writer_;
  at::Tensor buffer_;
  std::deque<at::Tensor> parts_;
};

}  // namespace tms
