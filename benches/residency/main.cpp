/// Eight models under a budget for three, served by tms and by the baseline.
///
/// `residency [REQUESTS]` sends that many requests to each. With a GPU the models are 2.5 GB each,
/// and it needs 64 GB of RAM. With none they are small. A wrong answer or an exceeded budget is a
/// failure.

#include <ATen/Context.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/randn.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/StringUtil.h>
#include <tms/tms.h>

#include <unistd.h>

#include <array>
#include <iomanip>
#include <iostream>
#include <string>

#include "baseline.h"
#include "traffic.h"

namespace {

struct Scale {
  std::int64_t width;
  int layers;
  int requests;
  /// The length of each half of the comparison of hits.
  double seconds;
};

/// Zipf's law, with an exponent of 1.2.
std::vector<double> skew() {
  std::vector<double> weights;
  for (int rank = 1; rank <= kModels; ++rank) {
    weights.push_back(std::pow(rank, -1.2));
  }
  return weights;
}

std::string tag_of(int model) { return "model " + std::to_string(model); }

/// The same models twice: paused in their tags for tms, and in pinned memory for the baseline.
struct Models {
  std::vector<Weights> tagged;
  std::vector<Weights> pinned;
};

/// Makes the models, and adds their right answers to `workload`.
Models make_models(const Scale& scale, Workload& workload) {
  const at::TensorOptions options = workload.inputs.front().options();
  const at::TensorOptions on_host =
      options.device(c10::kCPU).pinned_memory(workload.device.is_cuda());
  Models models{std::vector<Weights>(kModels), std::vector<Weights>(kModels)};
  for (int model = 0; model < kModels; ++model) {
    Weights reference;
    for (int layer = 0; layer < scale.layers; ++layer) {
      reference.push_back(at::empty({scale.width, scale.width}, options).normal_(0, 0.02));
      models.pinned[model].push_back(
          at::empty({scale.width, scale.width}, on_host).copy_(reference.back()));
    }
    std::vector<at::Tensor>& answers = workload.answers.emplace_back();
    for (const at::Tensor& input : workload.inputs) {
      answers.push_back(infer({reference}, input));
    }
    const tms::Region region(tag_of(model), tms::Backup::Host, tms::Retain::Yes, workload.device);
    for (const at::Tensor& weight : reference) {
      models.tagged[model].push_back(weight.clone());
    }
    tms::pause(tag_of(model));
  }
  return models;
}

Host with_tms(const tms::Residency& residency, const std::vector<Weights>& models) {
  return [&](int model) {
    const auto lease = std::make_shared<tms::Lease>(residency.request(tag_of(model)));
    const bool is_hit = lease->wait(tms::Seconds(0));
    TORCH_CHECK(is_hit || lease->wait());
    return Booking{models[model], is_hit, lease};
  };
}

template <typename Call>
double median_time(int runs, const Call& call) {
  Times times;
  for (int run = 0; run < runs; ++run) {
    const Clock::time_point start = Clock::now();
    call(run);
    times.push_back(milliseconds_since(start));
  }
  return percentile(times, 50);
}

/// Serves all the clients' requests, and then lone requests that each need another model.
void measure_host(const std::string& name, const Workload& workload, const Host& host,
                  int requests) {
  const Outcome outcome = send({kClients, skew(), requests, INFINITY}, workload, host);
  const double lone =
      median_time(3 * kModels, [&](int run) { ask(workload, host, run % kModels, 0); });
  const std::size_t count = outcome.hits.size() + outcome.misses.size();
  std::cout << "| " << name << " | " << count << " | " << outcome.misses.size();
  for (const Times& times : {outcome.hits, outcome.misses}) {
    std::cout << " | " << percentile(times, 50) << " | " << percentile(times, 99);
  }
  std::cout << " | " << static_cast<double>(count) / outcome.seconds << " | " << lone << " |\n";
}

/// The p99 of hits on two models while a third slot is swapped without a break, and while not.
std::pair<double, double> hits_with_and_without_swaps(const tms::Residency& residency,
                                                      const Workload& workload, const Host& host,
                                                      double seconds) {
  const std::array keep{residency.use(tag_of(0)), residency.use(tag_of(1))};
  const Traffic hot{kClients - 1, {1, 1}, INT32_MAX / 2, seconds};
  const double idle = percentile(send(hot, workload, host).hits, 99);
  std::atomic<bool> is_over = false;
  std::future<void> swaps = std::async(std::launch::async, [&] {
    for (int turn = 0; !is_over; ++turn) {
      residency.use(tag_of(2 + turn % 2)).release();
    }
  });
  const auto stop = c10::make_scope_exit([&] { is_over = true; });
  const double busy = percentile(send(hot, workload, host).hits, 99);
  is_over = true;
  swaps.get();
  return {busy, idle};
}

void measure_targets(const tms::Residency& residency, const Workload& workload, const Host& host,
                     double seconds) {
  const std::int64_t bytes = tms::stats(tag_of(0)).live_bytes;
  const at::Tensor pinned = at::empty({bytes}, at::dtype(at::kByte).pinned_memory(at::hasCUDA()));
  const at::Tensor target = pinned.to(workload.device, at::kByte, false, true);
  const double copy = median_time(9, [&](int /*run*/) { target.copy_(pinned); });
  const double miss =
      median_time(3 * kModels, [&](int run) { residency.use(tag_of(run % kModels)).release(); });
  const std::string last = tag_of(kModels - 1);
  const auto thousand_hits = [&](const tms::Residency& asked) {
    return median_time(101, [&](int /*run*/) {
      for (int hit = 0; hit < 1000; ++hit) {
        asked.use(last).release();
      }
    });
  };
  tms::ResidencyOptions options{workload.device};
  options.shared = c10::str("benchmark ", getpid());
  const double hit = thousand_hits(residency);
  const double shared_hit = thousand_hits(tms::Residency(2 * bytes, options));
  const auto [busy, idle] = hits_with_and_without_swaps(residency, workload, host, seconds);

  std::cout << std::setprecision(2) << "| a lone load / a raw pinned copy | " << miss << " / "
            << copy << " ms = " << miss / copy << " | <= 0.9 |\n| a hit | " << hit
            << " us | < 5 |\n| a hit in a group | " << shared_hit
            << " us | < 20 |\n| hits' p99, swapping / idle | " << busy << " / " << idle
            << " ms = " << busy / idle << " | <= 1.5 |\n";
}

/// One client asks for three models in turn, under a budget for 2.8 of them.
double requests_a_second_in_turn(const Workload& workload, const std::vector<Weights>& models,
                                 bool partial) {
  tms::pause();
  const std::int64_t budget = tms::stats(tag_of(0)).live_bytes * 14 / 5;
  const tms::Residency residency(budget, {workload.device, {}, {}, partial});
  const Host host = with_tms(residency, models);
  const auto round = [&](int /*run*/) {
    for (int model = 0; model < 3; ++model) {
      ask(workload, host, model, 0);
    }
  };
  return 3000 / median_time(21, round);
}

void run(std::optional<std::int64_t> requests) {
  const c10::Device device = at::hasCUDA() ? c10::Device(c10::kCUDA, 0) : c10::kCPU;
  Scale scale = device.is_cuda() ? Scale{4096, 75, 4000, 4} : Scale{512, 4, 1000, 0.25};
  scale.requests = static_cast<int>(requests.value_or(scale.requests));
  const at::TensorOptions options =
      at::device(device).dtype(device.is_cuda() ? at::kBFloat16 : at::kFloat);
  Workload workload{device, at::randn({16, 1, scale.width}, options).unbind(), {}, {}};
  for (int client = 0; client < kClients; ++client) {
    workload.streams.push_back(side_stream(device));
  }
  const Models models = make_models(scale, workload);

  std::cout << std::unitbuf << std::fixed << std::setprecision(1) << "On " << device
            << ", in milliseconds:\n\n"
            << "| | Requests | Misses | Hit p50 | p99 | Miss p50 | p99 | Requests/s | Lone miss |\n"
            << "| --- | ---: | ---: | ---: | ---: | ---: | ---: | ---: | ---: |\n";
  {
    Baseline baseline(models.pinned, device);
    measure_host("baseline", workload, std::ref(baseline), scale.requests);
  }

  tms::resume(tag_of(0));
  const std::int64_t budget = kResident * tms::stats(tag_of(0)).resident_bytes;
  tms::pause(tag_of(0));
  const tms::Residency residency(budget, device);
  const Host host = with_tms(residency, models.tagged);
  tms::reset_peak_stats();
  measure_host("tms", workload, host, scale.requests);

  std::cout << "\n| tms | Measured | Target |\n| --- | ---: | ---: |\n";
  measure_targets(residency, workload, host, scale.seconds);
  const std::int64_t peak = tms::stats().peak_resident_bytes;
  std::cout << "| peak resident bytes | " << peak << " | <= " << budget << " |\n";
  TORCH_CHECK(peak <= budget, "the models took ", peak, " bytes of a budget of ", budget);

  residency.close();
  const double whole = requests_a_second_in_turn(workload, models.tagged, false);
  const double partial = requests_a_second_in_turn(workload, models.tagged, true);
  std::cout << "| three in turn, requests/s: partial / whole | " << partial << " / " << whole
            << " = " << partial / whole << " | >= 2.5 |\n";
}

}  // namespace

int main(int count, char** arguments) try {
  const std::optional<std::int64_t> requests =
      count == 2 ? c10::tryToNumber<std::int64_t>(arguments[1]) : std::nullopt;
  TORCH_CHECK(count == 1 || requests > 0, "usage: residency [REQUESTS]");
  // With CUDA's default of 8, requests would share a queue with a swap, and wait behind it.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
  run(requests);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
