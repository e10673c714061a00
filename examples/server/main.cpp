/// Serves more AOTInductor packages and TorchScript models than fit.

#include <ATen/Context.h>

#include <charconv>
#include <csignal>
#include <iostream>
#include <thread>

#include "routes.h"

namespace {

constexpr const char* kUsage = R"(usage: server FOLDER --budget-mib N [OPTION VALUE]...
  --budget-mib N       the memory that resident models may have
  --host-budget-mib N  the RAM beyond which backups move to disk
  --shared NAME        share the budget with other processes that give this name
  --idle-seconds N     pause a model that has been idle this long
  --timeout-seconds N  the longest wait for a model (60)
  --max-body-kib N     the largest request (1024)
  --threads N          requests at a time (16)
  --device DEVICE      cuda:0 if there is one, else cpu
  --host ADDRESS       127.0.0.1; there is no authentication
  --port N             8080; 0 takes a free one)";

class Options {
 public:
  explicit Options(const std::vector<std::string>& arguments) {
    for (std::size_t index = 0; index < arguments.size(); index += 2) {
      TORCH_CHECK(index + 1 < arguments.size(), arguments[index], " needs a value\n", kUsage);
      values_[arguments[index]] = arguments[index + 1];
    }
  }

  std::optional<std::string> text(const std::string& name) {
    auto entry = values_.extract(name);
    return entry ? std::optional(entry.mapped()) : std::nullopt;
  }

  /// In multiples of `unit`.
  std::optional<std::int64_t> number(const std::string& name, std::int64_t unit = 1, int least = 0,
                                     int most = INT32_MAX) {
    const std::optional<std::string> digits = text(name);
    if (!digits) {
      return std::nullopt;
    }
    int value = -1;
    const char* end = digits->data() + digits->size();
    const bool is_whole = std::from_chars(digits->data(), end, value).ptr == end;
    TORCH_CHECK(is_whole && least <= value && value <= most, name, " must be a whole number from ",
                least, " to ", most, ", not ", *digits);
    return value * unit;
  }

  void require_none_left() const {
    TORCH_CHECK(values_.empty(), "unknown option ", values_.begin()->first, '\n', kUsage);
  }

 private:
  std::map<std::string, std::string> values_;
};

int bind(httplib::Server& server, const std::string& host, int port) {
  // The library's default, SO_REUSEPORT, would let a second server take half the requests.
  server.set_socket_options([](socket_t socket) {
    const int yes = 1;
    setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
  });
  const int bound = port == 0 ? server.bind_to_any_port(host) : port;
  TORCH_CHECK(port == 0 ? bound > 0 : server.bind_to_port(host, port), "cannot listen on ", host,
              ':', port);
  return bound;
}

void serve(const std::string& folder, Options options, const sigset_t& stop_signals) {
  const c10::Device device(options.text("--device").value_or(at::hasCUDA() ? "cuda:0" : "cpu"));
  const auto budget = options.number("--budget-mib", 1 << 20);
  tms::ResidencyOptions terms{device};
  terms.host_budget_bytes = options.number("--host-budget-mib", 1 << 20);
  terms.shared = options.text("--shared");
  if (const auto idle = options.number("--idle-seconds")) {
    terms.idle_timeout = tms::Seconds(*idle);
  }
  const tms::Seconds timeout(options.number("--timeout-seconds").value_or(60));
  const auto most_body_bytes = options.number("--max-body-kib", 1 << 10).value_or(1 << 20);
  const auto threads = options.number("--threads", 1, 1, 1024).value_or(16);
  const std::string host = options.text("--host").value_or("127.0.0.1");
  const auto port = static_cast<int>(options.number("--port", 1, 0, 65535).value_or(8080));
  options.require_none_left();
  TORCH_CHECK(budget, "--budget-mib is missing\n", kUsage);

  Models models(folder, device, tms::Residency(budget.value_or(0), terms), timeout, threads);
  httplib::Server server;
  server.new_task_queue = [threads] { return new httplib::ThreadPool(threads); };
  add_routes(server, models, most_body_bytes);
  const int bound = bind(server, host, port);
  std::thread listener([&] { server.listen_after_bind(); });
  while (!server.is_running()) {
    std::this_thread::yield();
  }
  std::cout << "serving " << c10::Join(", ", models.names()) << " on " << device << " at http://"
            << host << ':' << bound << std::endl;  // NOLINT(performance-avoid-endl)
  int received = 0;
  sigwait(&stop_signals, &received);
  server.stop();
  listener.join();
}

}  // namespace

int main(int count, char** arguments) try {
  TORCH_CHECK(count > 1 && arguments[1][0] != '-', kUsage);
  // With CUDA's default of 8, requests would share a queue with a swap, and wait behind it.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", 0);
  // Before any thread starts, so that all inherit it.
  sigset_t stop_signals;
  sigemptyset(&stop_signals);
  sigaddset(&stop_signals, SIGINT);
  sigaddset(&stop_signals, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &stop_signals, nullptr);
  serve(arguments[1], Options({arguments + 2, arguments + count}), stop_signals);
} catch (const c10::Error& error) {
  std::cerr << error.what_without_backtrace() << '\n';
  return 1;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
