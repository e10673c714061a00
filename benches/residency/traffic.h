/// Clients that send requests, time them and check every answer.
#pragma once

#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <future>
#include <mutex>
#include <random>

#include "model.h"

constexpr int kClients = 16;

using Clock = std::chrono::steady_clock;
using Times = std::vector<double>;

inline double milliseconds_since(Clock::time_point start) {
  return std::chrono::duration<double, std::milli>(Clock::now() - start).count();
}

inline double percentile(Times times, std::size_t percent) {
  std::sort(times.begin(), times.end());
  return times.empty() ? NAN : times[(times.size() - 1) * percent / 100];
}

struct Workload {
  c10::Device device;
  std::vector<at::Tensor> inputs;
  /// By model and input.
  std::vector<std::vector<at::Tensor>> answers;
  /// Each client keeps its stream from run to run, so that no two share a hardware queue.
  std::vector<std::optional<c10::Stream>> streams;
};

struct Reply {
  bool is_hit;
  double milliseconds;
};

/// Sends one request on the current stream, and checks the answer.
inline Reply ask(const Workload& workload, const Host& host, int model, std::size_t input) {
  const Clock::time_point asked = Clock::now();
  Booking booking = host(model);
  const at::Tensor answer = infer(booking, workload.inputs[input]);
  booking.hold.reset();
  const double time = milliseconds_since(asked);
  TORCH_CHECK(answer.equal(workload.answers[model][input]), "model ", model, " answered wrongly");
  return {booking.is_hit, time};
}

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
    const c10::OptionalStreamGuard stream(workload.streams.at(seed));
    // This gives the thread a context, without which cuBLAS warns.
    current_stream(workload.device).synchronize();
    std::mt19937 random(seed);
    std::discrete_distribution<int> models(traffic.weights.begin(), traffic.weights.end());
    while (sent++ < traffic.most_requests &&
           milliseconds_since(start) < 1000 * traffic.most_seconds) {
      const int model = models(random);
      const Reply reply = ask(workload, host, model, random() % workload.inputs.size());
      const std::scoped_lock lock(mutex);
      (reply.is_hit ? outcome.hits : outcome.misses).push_back(reply.milliseconds);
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
