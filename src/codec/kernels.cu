// The GPU twin of this folder's Rust, which documents the formats. Each chunk gets kThreads
// threads.
//
// The core embeds kernels.ptx, which scripts/compile_kernels.py makes from this file.

// NVRTC has no standard library, and 32-bit indices are faster.
// NOLINTBEGIN(modernize-avoid-c-arrays, bugprone-implicit-widening-of-multiplication-result)

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

constexpr u32 kThreads = 512;
// Strands are unpacked independently, so smaller blocks can spread one launch over a whole GPU.
constexpr u32 kUnpackThreads = 128;
// This many blocks, with four loads in flight in each thread, keep a PCIe 5 link full.
constexpr u32 kPullBlocks = 8;
constexpr u32 kWarp = 32;
constexpr u32 kMaxTasks = 64;
constexpr u32 kUnit = 32;
constexpr u32 kEscape = 7;

struct Code {
  u32 format;
  u32 base;
};

struct Chunk {
  const uint4* start;
  u32 len;
  u16 fingerprint;
  u16 pack;
};

struct ChunkSummary {
  u64 digest[4];
  uint4 pattern;
  u32 varies;
  Code code;
  u32 escapes;
};

struct Task {
  uint4* chunk;
  u32* packed;
  u32 len;
  u32 packed_len;
  Code code;
  u32 pattern[4];
};

struct Tasks {
  Task at[kMaxTasks];
};

// Room for the longest unit. The spare vector keeps neighbouring rows in different banks.
using Row = uint4[kUnit / 4 + 1];

__device__ inline u32 low(u32 value, u32 bits) { return value & (~0U >> (32 - bits)); }

template <u32 Width, u32 Exponent>
struct Format {
  static constexpr u32 kWidth = Width;
  static constexpr u32 kExponent = Exponent;
  static constexpr u32 kMantissa = Width - 1 - Exponent;
  static constexpr u32 kField = Width - Exponent + 3;
  static constexpr u32 kPerWord = 32 / Width;
  static constexpr u32 kUnitWords = kUnit / kPerWord;

  __device__ static u32 element(const u32* words, u32 index) {
    return low(words[index / kPerWord] >> (index % kPerWord * Width), Width);
  }

  __device__ static u32 exponent(u32 element) { return low(element >> kMantissa, Exponent); }

  __device__ static u32 escapes(uint4 vector, u32 base) {
    const u32 words[] = {vector.x, vector.y, vector.z, vector.w};
    u32 count = 0;
#pragma unroll
    for (u32 i = 0; i < 4 * kPerWord; ++i) {
      count += exponent(element(words, i)) - base >= kEscape ? 1 : 0;
    }
    return count;
  }
};

// Calls `run` with the format that `number` names, if it names one.
template <typename Run>
__device__ inline void with_format(u32 number, Run run) {
  if (number == 1) {
    run(Format<16, 8>{});
  } else if (number == 2) {
    run(Format<16, 5>{});
  } else if (number == 3) {
    run(Format<32, 8>{});
  }
}

// The three parts of a packed chunk.
template <typename F>
struct Packed {
  u32 units;
  u32* fields;
  u32* starts;
  u8* escapes;
  // Bounds every escape access, in case a stray writer changed the chunk after its survey.
  u32 capacity;

  __device__ explicit Packed(const Task& task)
      : units(task.len / 4 / F::kUnitWords),
        fields(task.packed),
        starts(fields + units * F::kField),
        escapes(reinterpret_cast<u8*>(starts + min(units, kThreads))),
        capacity(task.packed_len - 4 * (units * F::kField + min(units, kThreads))) {}
};

__device__ inline Code choose_code(const uint4* chunk, u32 vectors) {
  __shared__ u32 histogram[3][256];
  // Bits, format and base, so that the least value is the best code.
  __shared__ u32 best;
  const u32 thread = threadIdx.x;
  const u32 samples = min(vectors, kThreads);
  if (thread < 256) {
    histogram[0][thread] = histogram[1][thread] = histogram[2][thread] = 0;
  }
  if (thread == 0) {
    best = 128 * samples << 10;
  }
  __syncthreads();
  if (thread < samples) {
    const uint4 vector = chunk[thread * vectors / samples];
    const u32 words[] = {vector.x, vector.y, vector.z, vector.w};
#pragma unroll
    for (u32 number = 1; number <= 3; ++number) {
      with_format(number, [&](auto format) {
        using F = decltype(format);
#pragma unroll
        for (u32 i = 0; i < 4 * F::kPerWord; ++i) {
          atomicAdd(&histogram[number - 1][F::exponent(F::element(words, i))], 1U);
        }
      });
    }
  }
  __syncthreads();
  for (u32 number = 1; number <= 3 && thread <= 256 - kEscape; ++number) {
    with_format(number, [&](auto format) {
      using F = decltype(format);
      const u32 elements = samples * 4 * F::kPerWord;
      u32 escapes = elements;
      for (u32 offset = 0; offset < kEscape; ++offset) {
        escapes -= histogram[number - 1][thread + offset];
      }
      atomicMin(&best, (elements * F::kField + 8 * escapes) << 10 | number << 8 | thread);
    });
  }
  __syncthreads();
  return {low(best >> 8, 2), low(best, 8)};
}

__device__ inline void add_to_digest(u64* digest, uint4 data, const uint4* key) {
  const uint4 a = key[0];
  const uint4 b = key[1];
  const uint4 c = key[2];
  const u32 k[] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w, c.x, c.y};
#pragma unroll
  for (u32 pass = 0; pass < 4; ++pass) {
    digest[pass] += static_cast<u64>(data.x + k[2 * pass]) * (data.y + k[2 * pass + 1]);
    digest[pass] += static_cast<u64>(data.z + k[2 * pass + 2]) * (data.w + k[2 * pass + 3]);
  }
}

extern "C" __global__ void __launch_bounds__(kThreads)
    tms_survey(const Chunk* chunks, const uint4* key, ChunkSummary* summaries) {
  // The four parts of the digest, then escapes, then threads that saw the pattern broken.
  __shared__ u64 totals[6][kThreads];
  const u32 thread = threadIdx.x;
  const Chunk chunk = chunks[blockIdx.x];
  const u32 vectors = chunk.len / 16;
  const Code code = chunk.pack != 0 ? choose_code(chunk.start, vectors) : Code{0, 0};
  const uint4 first = chunk.start[0];

  u64 digest[4] = {};
  u32 escapes = 0;
  u32 difference = 0;
  constexpr u32 kInFlight = 4;
  for (u32 start = thread; start < vectors; start += kInFlight * kThreads) {
    uint4 loaded[kInFlight];
#pragma unroll
    for (u32 n = 0; n < kInFlight; ++n) {
      loaded[n] = chunk.start[min(start + n * kThreads, vectors - 1)];
    }
#pragma unroll
    for (u32 n = 0; n < kInFlight; ++n) {
      const u32 index = start + n * kThreads;
      const uint4 v = loaded[n];
      if (index < vectors) {
        difference |= (v.x ^ first.x) | (v.y ^ first.y) | (v.z ^ first.z) | (v.w ^ first.w);
        with_format(code.format, [&](auto format) { escapes += format.escapes(v, code.base); });
        if (chunk.fingerprint != 0) {
          add_to_digest(digest, v, key + index);
        }
      }
    }
  }

  for (u32 pass = 0; pass < 4; ++pass) {
    totals[pass][thread] = digest[pass];
  }
  totals[4][thread] = escapes;
  totals[5][thread] = difference != 0 ? 1 : 0;
  for (u32 half = kThreads / 2; half > 0; half /= 2) {
    __syncthreads();
    for (u32 row = 0; row < 6 && thread < half; ++row) {
      totals[row][thread] += totals[row][thread + half];
    }
  }
  if (thread == 0) {
    summaries[blockIdx.x] = {{totals[0][0], totals[1][0], totals[2][0], totals[3][0]},
                             first,
                             totals[5][0] != 0 ? 1U : 0U,
                             code,
                             static_cast<u32>(totals[4][0])};
  }
}

template <typename F>
__device__ inline void pack(const Task& task, u32* counts) {
  constexpr u32 kVectors = F::kUnitWords / 4;
  const Packed<F> packed(task);
  const u32 strand = threadIdx.x;

  u32 count = 0;
#pragma unroll 2
  for (u32 unit = strand; unit < packed.units; unit += kThreads) {
#pragma unroll
    for (u32 n = 0; n < kVectors; ++n) {
      count += F::escapes(task.chunk[unit * kVectors + n], task.code.base);
    }
  }
  counts[strand] = count;
  __syncthreads();
  if (strand >= packed.units) {
    return;
  }
  u32 cursor = 0;
  for (u32 earlier = 0; earlier < strand; ++earlier) {
    cursor += counts[earlier];
  }
  packed.starts[strand] = cursor;

  for (u32 unit = strand; unit < packed.units; unit += kThreads) {
    u32 words[F::kUnitWords];
#pragma unroll
    for (u32 n = 0; n < kVectors; ++n) {
      const uint4 vector = task.chunk[unit * kVectors + n];
      words[4 * n] = vector.x;
      words[4 * n + 1] = vector.y;
      words[4 * n + 2] = vector.z;
      words[4 * n + 3] = vector.w;
    }
    u32 fields[F::kField + 1] = {};
#pragma unroll
    for (u32 i = 0; i < kUnit; ++i) {
      const u32 element = F::element(words, i);
      const u32 offset = min(F::exponent(element) - task.code.base, kEscape);
      if (offset == kEscape && cursor < packed.capacity) {
        packed.escapes[cursor++] = F::exponent(element);
      }
      const u32 sign = element >> (F::kWidth - 1);
      const u32 field = (sign << 3 | offset) << F::kMantissa | low(element, F::kMantissa);
      const u64 shifted = static_cast<u64>(field) << (i * F::kField % 32);
      fields[i * F::kField / 32] |= static_cast<u32>(shifted);
      fields[i * F::kField / 32 + 1] |= static_cast<u32>(shifted >> 32);
    }
#pragma unroll
    for (u32 n = 0; n < F::kField; ++n) {
      packed.fields[n * packed.units + unit] = fields[n];
    }
  }
}

// Decodes a unit as if its escapes were offsets like any other, into `words` that are zero. Returns
// a bit for each element that is an escape, with the first element's at the top.
template <typename F>
__device__ inline u32 decode_unit(const u32* fields, u32 base, u32* words) {
  u32 escapes = 0;
#pragma unroll
  for (u32 i = 0; i < kUnit; ++i) {
    const u32 at = i * F::kField / 32;
    const u32 field = (static_cast<u64>(fields[at + 1]) << 32 | fields[at]) >> (i * F::kField % 32);
    const u32 sign = low(field >> (F::kField - 1), 1) << (F::kWidth - 1);
    const u32 element = sign + low(field, F::kField - 1) + (base << F::kMantissa);
    words[i / F::kPerWord] += element << (i % F::kPerWord * F::kWidth);
    escapes |= low(field >> F::kMantissa, 3) == kEscape ? 1U << 31 >> i : 0;
  }
  return escapes;
}

// A thread's unit is 64 or 128 bytes long, so stores straight from its registers would each fill
// half a sector. The units of a warp pass through shared memory instead, where the escapes are
// corrected too.
template <typename F>
__device__ inline void unpack(const Task& task, u32 strand, Row* rows) {
  constexpr u32 kVectors = F::kUnitWords / 4;
  const Packed<F> packed(task);
  const u32 lane = strand % kWarp;
  const u32 last = packed.units - 1;
  u32 cursor = packed.starts[min(strand, last)];
  u32 fields[F::kField + 1] = {};
  const auto fetch = [&](u32 unit) {
#pragma unroll
    for (u32 n = 0; n < F::kField; ++n) {
      fields[n] = packed.fields[n * packed.units + min(unit, last)];
    }
  };
  fetch(strand);
  for (u32 first = strand - lane; first <= last; first += kThreads) {
    u32 words[F::kUnitWords] = {};
    u32 escapes = decode_unit<F>(fields, task.code.base, words);
    // The next unit's loads are in flight during the rest of this turn.
    fetch(first + kThreads + lane);
#pragma unroll
    for (u32 n = 0; n < kVectors; ++n) {
      rows[lane][n] = {words[4 * n], words[4 * n + 1], words[4 * n + 2], words[4 * n + 3]};
    }
    // Each correction is added, which also undoes any carry out of the escape's exponent.
#pragma unroll 1
    while (escapes != 0 && cursor < packed.capacity) {
      const u32 i = __clz(escapes);
      escapes ^= 1U << 31 >> i;
      const u32 error = packed.escapes[cursor++] - (task.code.base + kEscape);
      reinterpret_cast<u32*>(rows[lane])[i / F::kPerWord] +=
          error << (i % F::kPerWord * F::kWidth + F::kMantissa);
    }
    __syncwarp();
#pragma unroll
    for (u32 n = 0; n < kVectors; ++n) {
      const u32 index = n * kWarp + lane;
      if (first + index / kVectors <= last) {
        task.chunk[first * kVectors + index] = rows[index / kVectors][index % kVectors];
      }
    }
    __syncwarp();
  }
}

extern "C" __global__ void __launch_bounds__(kThreads) tms_pack(const Tasks tasks) {
  __shared__ u32 counts[kThreads];
  const Task task = tasks.at[blockIdx.x];
  with_format(task.code.format, [&](auto format) { pack<decltype(format)>(task, counts); });
}

__device__ inline void unpack_task(const Task& task, u32 strand) {
  __shared__ Row rows[kUnpackThreads];
  with_format(task.code.format, [&](auto format) {
    unpack<decltype(format)>(task, strand, rows + threadIdx.x / kWarp * kWarp);
  });
  if (task.code.format == 0) {
    for (u32 index = strand; index < task.len / 16; index += kThreads) {
      task.chunk[index] = {task.pattern[0], task.pattern[1], task.pattern[2], task.pattern[3]};
    }
  }
}

extern "C" __global__ void __launch_bounds__(kUnpackThreads) tms_unpack(const Tasks tasks) {
  const u32 thread = blockIdx.x * kUnpackThreads + threadIdx.x;
  const Task task = tasks.at[thread / kThreads];
  unpack_task(task, thread % kThreads);
}

extern "C" __global__ void __launch_bounds__(kThreads)
    tms_pull(const uint4* start, const uint4* end, uint4* to) {
  constexpr u32 kStride = kPullBlocks * kThreads;
  const u32 count = end - start;
  for (u32 index = blockIdx.x * kThreads + threadIdx.x; index < count; index += 4 * kStride) {
    uint4 vectors[4] = {};
#pragma unroll
    for (u32 n = 0; n < 4; ++n) {
      if (index + n * kStride < count) {
        vectors[n] = start[index + n * kStride];
      }
    }
#pragma unroll
    for (u32 n = 0; n < 4; ++n) {
      if (index + n * kStride < count) {
        to[index + n * kStride] = vectors[n];
      }
    }
  }
}

// NOLINTEND(modernize-avoid-c-arrays, bugprone-implicit-widening-of-multiplication-result)
