/// Clients that send requests, time them and check every answer.
#pragma once

#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <torch/csrc/jit/python/update_graph_executor_opt.h>

#include <atomic>
#include <future>
#include <random>

#include "hosts.h"

using Clock = std::chrono::steady_clock;
using Times = std::vector<double>;

inline double milliseconds_since(Clock::time_point start) {
  return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
}

inline double percentile(Times times, std::size_t percent) {
  std::sort(times.begin(), times.end());
  return times.empty() ? NAN : times[(times.size() - 1) * percent / 100];
}

/// Ends when the answer is on the host. Unoptimised, so that every run has the same kernels.
inline at::Tensor infer(Module& module, const at::Tensor& input) {
  const torch::jit::GraphOptimizerEnabledGuard unoptimised(false);
  return module.forward({input}).toTensor().cpu();
}

struct Workload {
  c10::Device device;
  std::vector<at::Tensor> inputs;
  /// By model and input.
  std::vector<std::vector<at::Tensor>> answers;
};

struct Traffic {
  int clients;
  /// How often each model is asked for.
  std::vector<double> weights;
  int most_requests;
  double most_seconds;
};

struct Outcome {
  Times hits;
  Times misses;
  double seconds = 0;
};

inline Outcome send(const Traffic& traffic, const Workload& workload, const Host& host) {
  std::atomic<int> sent = 0;
  std::mutex mutex;
  Outcome outcome;
  const Clock::time_point start = Clock::now();
  const auto client = [&](int seed) {
    const c10::impl::VirtualGuardImpl backend(workload.device.type());
    const c10::OptionalStreamGuard stream(
        workload.device.is_cuda() ? std::optional(backend.getStreamFromGlobalPool(workload.device))
                                  : std::nullopt);
    if (workload.device.is_cuda()) {
      // Gives the thread a context, without which cuBLAS warns.
      backend.synchronizeStream(backend.getStream(workload.device));
    }
    std::mt19937 random(seed);
    std::discrete_distribution<int> models(traffic.weights.begin(), traffic.weights.end());
    while (sent++ < traffic.most_requests &&
           milliseconds_since(start) < 1000 * traffic.most_seconds) {
      const int model = models(random);
      const std::size_t input = random() % workload.inputs.size();
      const Clock::time_point asked = Clock::now();
      Booking booking = host(model);
      const at::Tensor answer = infer(booking.module, workload.inputs[input]);
      booking.hold.reset();
      const double time = milliseconds_since(asked);
      TORCH_CHECK(answer.equal(workload.answers[model][input]), tag_of(model), " answered wrongly");
      const std::scoped_lock lock(mutex);
      (booking.is_hit ? outcome.hits : outcome.misses).push_back(time);
    }
  };
  std::vector<std::future<void>> clients;
  clients.reserve(traffic.clients);
  for (int seed = 0; seed < traffic.clients; ++seed) {
    clients.push_back(std::async(std::launch::async, client, seed));
  }
  for (std::future<void>& each : clients) {
    each.get();
  }
  outcome.seconds = milliseconds_since(start) / 1000;
  return outcome;
}
