/// Runs tms's real kernel source on the CPU. Each thread of a block is a fiber, and
/// a barrier passes control on to the next.

#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <string_view>
#include <utility>

#include "machine.h"

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

namespace {

struct {
  unsigned x;
} threadIdx, blockIdx;

using std::min;

void atomicAdd(unsigned* at, unsigned value) { *at += value; }
void atomicMin(unsigned* at, unsigned value) { *at = min(*at, value); }
void yield();
void wait_for_block();
unsigned ballot(unsigned mask, bool vote);

unsigned funnel_left(uint64_t low, uint64_t high, unsigned count) {
  return (high << 32 | low) << count % 32 >> 32;
}

unsigned funnel_right(uint64_t low, uint64_t high, unsigned count) {
  return (high << 32 | low) >> count % 32;
}

}  // namespace

// NOLINTBEGIN(bugprone-reserved-identifier, bugprone-suspicious-include): they are CUDA's names.
#define __device__
#define __global__
#define __shared__ static
#define __launch_bounds__(threads)
#define __syncthreads wait_for_block
#define __syncwarp yield
#define __clz __builtin_clz
#define __popc __builtin_popcount
#define __ballot_sync ballot
#define __funnelshift_l funnel_left
#define __funnelshift_r funnel_right
#include "../../src/codec/kernels.cu"
#include "../../src/codec/rows.cu"
// NOLINTEND(bugprone-reserved-identifier, bugprone-suspicious-include)

namespace {

/// The buffer of the compiler's own `setjmp`, which takes a fraction of the C library's time.
using Resumption = std::array<void*, 5>;

/// `setcontext` makes a system call, so it only starts a fiber. Later switches are jumps.
struct Fiber {
  Resumption resumption;
  bool is_started;
  bool is_done;
  bool is_at_barrier;
  unsigned ballots;
  std::array<char, 32 << 10> stack;
};

// The machine's lock keeps these to one block at a time.
std::array<Fiber, kThreads> fibers;
Resumption scheduler;
const fake::Work* body;

/// The compiler's `longjmp` must not be in the function that has its `setjmp`.
[[gnu::noinline]] void resume(Resumption& to) { __builtin_longjmp(to.data(), 1); }

// NOLINTBEGIN(clang-diagnostic-unknown-attributes): GCC must not keep registers across a switch.
[[gnu::noinline, gnu::noipa]] void jump(Resumption& from, Resumption& to);
[[gnu::noinline, gnu::noipa]] void start(Fiber& fiber);
// NOLINTEND(clang-diagnostic-unknown-attributes)

void jump(Resumption& from, Resumption& to) {
  if (__builtin_setjmp(from.data()) == 0) {
    resume(to);
  }
}

void yield() { jump(fibers[threadIdx.x].resumption, scheduler); }

void wait_for_block() {
  fibers[threadIdx.x].is_at_barrier = true;
  yield();
}

/// A lane can vote again before the later lanes have read the result, so two results take turns.
unsigned ballot(unsigned mask, bool vote) {
  static std::array<std::array<unsigned, 2>, kThreads / kWarp> results;
  unsigned& result = results[threadIdx.x / kWarp][fibers[threadIdx.x].ballots++ % 2];
  const unsigned lane = threadIdx.x % kWarp;
  result = (result & ~(1U << lane)) | static_cast<unsigned>(vote) << lane;
  yield();
  return result & mask;
}

void run_threads() {
  for (;;) {
    (*body)();
    fibers[threadIdx.x].is_done = true;
    yield();
  }
}

void start(Fiber& fiber) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fiber.stack.data(), 0, fiber.stack.size()};
  makecontext(&context, run_threads, 0);
  if (__builtin_setjmp(scheduler.data()) == 0) {
    setcontext(&context);
  }
}

void run_block(unsigned threads) {
  auto* const end = fibers.begin() + threads;
  std::for_each(fibers.begin(), end, [](Fiber& fiber) { fiber.is_done = false; });
  while (!std::all_of(fibers.begin(), end, [](const Fiber& fiber) { return fiber.is_done; })) {
    for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x) {
      Fiber& fiber = fibers[threadIdx.x];
      if (!std::exchange(fiber.is_started, true)) {
        start(fiber);
      } else if (!fiber.is_done && !fiber.is_at_barrier) {
        jump(scheduler, fiber.resumption);
      }
    }
    const auto is_still = [](const Fiber& fiber) { return fiber.is_done || fiber.is_at_barrier; };
    if (std::all_of(fibers.begin(), end, is_still)) {
      std::for_each(fibers.begin(), end, [](Fiber& fiber) { fiber.is_at_barrier = false; });
    }
  }
}

fake::Work on_grid(fake::Grid grid, fake::Work thread) {
  return [grid, thread = std::move(thread)] {
    body = &thread;
    for (blockIdx.x = 0; blockIdx.x < grid.blocks; ++blockIdx.x) {
      run_block(grid.threads);
    }
  };
}

fake::Work bind_survey(fake::Grid grid, void** arguments) {
  const auto* chunks = *static_cast<const Chunk**>(arguments[0]);
  const auto* key = *static_cast<const uint4**>(arguments[1]);
  auto* summaries = *static_cast<ChunkSummary**>(arguments[2]);
  return on_grid(grid, [=] { tms_survey(chunks, key, summaries); });
}

fake::Work bind_pull(fake::Grid grid, void** arguments) {
  const auto* start = *static_cast<const uint4**>(arguments[0]);
  const auto* end = *static_cast<const uint4**>(arguments[1]);
  auto* to = *static_cast<uint4**>(arguments[2]);
  return on_grid(grid, [=] { tms_pull(start, end, to); });
}

template <typename Argument, void (*Kernel)(Argument)>
fake::Work bind(fake::Grid grid, void** arguments) {
  return on_grid(grid, [own = *static_cast<const Argument*>(arguments[0])] { Kernel(own); });
}

}  // namespace

fake::Kernel fake::find_kernel(const char* name) {
  const std::map<std::string_view, Kernel> kernels = {
      {"tms_survey", bind_survey},
      {"tms_pull", bind_pull},
      {"tms_pack", bind<Tasks, tms_pack>},
      {"tms_unpack", bind<Tasks, tms_unpack>},
      {"tms_choose_slots", bind<RowLoad, tms_choose_slots>},
      {"tms_fill_slots", bind<RowLoad, tms_fill_slots>},
      {"tms_unpack_lines", bind<RowLoad, tms_unpack_lines>}};
  const auto found = kernels.find(name);
  return found != kernels.end() ? found->second : nullptr;
}
