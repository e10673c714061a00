// The GPU twin of rows.rs, which documents these types. It is compiled behind kernels.cu.
//
// A row load is three launches: one block chooses the slots, then a block for each record brings
// the misses over the link, and then every wanted record is unpacked.

// NOLINTBEGIN(modernize-avoid-c-arrays, bugprone-implicit-widening-of-multiplication-result)

constexpr u32 kMaxLines = 2048;
constexpr u32 kNone = ~0U;

enum class Picks : u32 { First, Int32, Int64, Offsets };  // NOLINT(performance-enum-size)

struct Selection {
  u64 start;
  u64 stride;
  u64 len;
  const void* indices;
  u64 count;
  u32 rows;
  Picks picks;
};

struct Lines {
  u64 len;
  u32 phase;
  u32 count;
};

struct Slot {
  u64 used_at;
  u64 line;
};

struct Step {
  u32 line;
  u32 slot;
  u32 is_miss;
};

struct Counters {
  u64 clock;
  u64 last_slice;
  u64 hits;
  u64 misses;
  u64 copied;
};

struct LineRecord {
  Task task;
  u32 start;
  u32 end;
};

struct RowLoad {
  Selection selection;
  Lines lines;
  Counters* counters;
  Slot* slots;
  Step* steps;
  const LineRecord* records;
  u8* cache;
  u8* to;
  u32 slot_len;
  u32 slot_count;
  u32 most_steps;
  u32 records_per_line;
};

// The row that the index at `at` picks. It is beyond the rows if the index picks none.
__device__ inline u64 picked_row(const Selection& selection, u64 at) {
  const auto* narrow = static_cast<const int*>(selection.indices);
  if (selection.picks == Picks::First) {
    return 0;
  }
  if (selection.picks == Picks::Offsets) {
    return narrow[at] != (at > 0 ? narrow[at - 1] : 0) ? at : selection.rows;
  }
  const auto* wide = static_cast<const long long*>(selection.indices);
  const long long number = selection.picks == Picks::Int32 ? narrow[at] : wide[at];
  return number < 0 ? number + selection.rows : number;
}

// What a line has in place of a slot's number.
constexpr u16 kUnwanted = 0xFFFF;
constexpr u16 kMissing = 0xFFFE;

__device__ inline void mark_missing(const RowLoad& load, u16* slot_of) {
  const Selection& selection = load.selection;
  const u64 count = selection.picks == Picks::Offsets ? selection.rows : selection.count;
  for (u64 at = threadIdx.x; at < count; at += kThreads) {
    const u64 row = picked_row(selection, at);
    if (row < selection.rows) {
      const u64 start = selection.start + row * selection.stride + load.lines.phase;
      for (u64 line = start / load.lines.len; line * load.lines.len < start + selection.len;
           ++line) {
        slot_of[line] = kMissing;
      }
    }
  }
}

// Lists the slots that were last used before `now`, oldest first, and then fills up with kUnwanted.
__device__ inline void list_victims(const u64* used_at, u32 count, u64 now, u16* victims) {
  for (u32 slot = threadIdx.x; slot < count; slot += kThreads) {
    u32 rank = 0;
    for (u32 other = 0; other < count; ++other) {
      rank += used_at[other] < used_at[slot] + (other < slot ? 1 : 0) ? 1 : 0;
    }
    victims[rank] = used_at[slot] < now ? slot : kUnwanted;
  }
}

// The analyser cannot know that a weight has at most kMaxLines lines, and no more slots.
// NOLINTBEGIN(clang-analyzer-security.ArrayBound)
extern "C" __global__ void __launch_bounds__(kThreads) tms_choose_slots(const RowLoad load) {
  __shared__ u16 slot_of[kMaxLines];
  __shared__ u64 used_at[kMaxLines];
  __shared__ u16 victims[kMaxLines];
  // The hits, the misses, and the misses' stored bytes divided by 128.
  __shared__ u32 totals[3];
  const u32 thread = threadIdx.x;
  const Counters before = thread < load.lines.count ? *load.counters : Counters{};
  const bool is_slice = load.selection.picks == Picks::First;
  const u64 start = load.selection.start;
  const u64 now = before.clock + (!is_slice || start <= before.last_slice ? 1 : 0);
  for (u32 line = thread; line < kMaxLines; line += kThreads) {
    slot_of[line] = victims[line] = kUnwanted;
  }
  if (thread < 3) {
    totals[thread] = 0;
  }
  __syncthreads();
  mark_missing(load, slot_of);
  __syncthreads();
  for (u32 index = thread; index < load.slot_count; index += kThreads) {
    const Slot slot = load.slots[index];
    const bool is_hit = slot.line != kNone && slot_of[slot.line] != kUnwanted;
    const bool is_ahead = is_slice && slot.line * load.lines.len > start && slot.used_at + 1 == now;
    used_at[index] = is_hit || is_ahead ? now : slot.used_at;
    if (is_hit) {
      slot_of[slot.line] = index;
    }
  }
  __syncthreads();
  list_victims(used_at, load.slot_count, now, victims);
  __syncthreads();

  for (u32 line = thread; line < load.lines.count; line += kThreads) {
    u32 earlier = 0;
    u32 earlier_misses = 0;
    for (u32 other = 0; other < line && slot_of[line] != kUnwanted; ++other) {
      earlier += slot_of[other] != kUnwanted ? 1 : 0;
      earlier_misses += slot_of[other] == kMissing ? 1 : 0;
    }
    // Only offsets that the op will refuse can pick more lines than there are steps.
    if (slot_of[line] == kUnwanted || earlier >= load.most_steps) {
      continue;
    }
    const u32 is_miss = slot_of[line] == kMissing ? 1 : 0;
    const u32 slot = is_miss != 0 ? victims[earlier_misses] : slot_of[line];
    load.steps[earlier] = {line, slot != kUnwanted ? slot : kNone, is_miss};
    if (slot != kUnwanted) {
      load.slots[slot] = {now, line};
    }
    atomicAdd(&totals[is_miss], 1U);
    if (is_miss != 0) {
      atomicAdd(&totals[2], load.records[(line + 1) * load.records_per_line - 1].end / 128);
    }
  }
  __syncthreads();
  for (u32 step = totals[0] + totals[1] + thread; step < load.most_steps; step += kThreads) {
    load.steps[step] = {kNone, kNone, 0};
  }
  if (thread == 0) {
    *load.counters = {now, is_slice ? start : ~0ULL, before.hits + totals[0],
                      before.misses + totals[1], before.copied + 128ULL * totals[2]};
  }
}
// NOLINTEND(clang-analyzer-security.ArrayBound)

__device__ inline LineRecord record_of(const RowLoad& load, Step step, u32 index) {
  return load.records[step.line * load.records_per_line + index % load.records_per_line];
}

__device__ inline u32* place_of(const RowLoad& load, Step step, const LineRecord& record) {
  return reinterpret_cast<u32*>(load.cache + u64{step.slot} * load.slot_len + record.start);
}

extern "C" __global__ void __launch_bounds__(kThreads) tms_fill_slots(const RowLoad load) {
  // Each read of pinned memory crosses the link, so one thread reads for the block.
  __shared__ Step step;
  __shared__ LineRecord record;
  if (threadIdx.x == 0) {
    step = load.steps[blockIdx.x / load.records_per_line];
    record = step.is_miss != 0 ? record_of(load, step, blockIdx.x) : LineRecord{};
  }
  __syncthreads();
  if (step.slot != kNone) {
    copy_vectors(record.task.packed, record.task.packed_len, place_of(load, step, record),
                 threadIdx.x);
  }
}

extern "C" __global__ void __launch_bounds__(kUnpackThreads) tms_unpack_lines(const RowLoad load) {
  __shared__ Step step;
  __shared__ LineRecord record;
  const u32 thread = blockIdx.x * kUnpackThreads + threadIdx.x;
  if (threadIdx.x == 0) {
    step = load.steps[thread / kThreads / load.records_per_line];
    record = step.line != kNone ? record_of(load, step, thread / kThreads) : LineRecord{};
  }
  __syncthreads();
  Task task = record.task;
  task.chunk = reinterpret_cast<uint4*>(load.to + reinterpret_cast<u64>(task.chunk));
  // A line that has no slot is read from where it is stored.
  task.packed = step.slot != kNone ? place_of(load, step, record) : task.packed;
  if (task.code.format == 0 && task.packed_len > 0) {
    copy_vectors(task.packed, task.len, task.chunk, thread % kThreads);
  } else if (task.len > 0) {
    unpack_task(task, thread % kThreads);
  }
}

// NOLINTEND(modernize-avoid-c-arrays, bugprone-implicit-widening-of-multiplication-result)
