/// The model that is served, and the interface of the ways to keep some models resident.
#pragma once

#include <ATen/ops/mm.h>
#include <ATen/ops/tanh.h>
#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <functional>
#include <memory>
#include <optional>
#include <vector>

constexpr int kModels = 8;
constexpr int kResident = 3;

/// A model is one square matrix for each layer.
using Weights = std::vector<at::Tensor>;

/// A model that is resident until `hold` is dropped.
struct Booking {
  c10::ArrayRef<at::Tensor> weights;
  bool is_hit = true;
  std::shared_ptr<void> hold = nullptr;
  /// While the weights are still being copied, each layer has an event that marks its arrival.
  c10::ArrayRef<c10::Event> arrivals = {};
};

using Host = std::function<Booking(int model)>;

/// A stream from torch's pool, or none on the CPU.
inline std::optional<c10::Stream> side_stream(c10::Device device) {
  if (device.is_cpu()) {
    return std::nullopt;
  }
  return c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device);
}

inline c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

/// Every weight bears on the answer. This returns when the answer is on the host.
inline at::Tensor infer(const Booking& booking, at::Tensor x) {
  const c10::Stream stream = current_stream(x.device());
  for (std::size_t layer = 0; layer < booking.weights.size(); ++layer) {
    if (!booking.arrivals.empty()) {
      booking.arrivals[layer].block(stream);
    }
    x = at::tanh(at::mm(x, booking.weights[layer]));
  }
  // Waiting inside a copy to pageable memory could hold up other threads' calls to the driver.
  stream.synchronize();
  return x.cpu();
}
