// The GPU twin of exponent.rs.
#pragma once

#include "types.cuh"

// NOLINTBEGIN(modernize-avoid-c-arrays, bugprone-implicit-widening-of-multiplication-result)

namespace exponent {

constexpr u32 kUnit = 32;
constexpr u32 kEscape = 7;

// Room for the longest unit. The spare vector keeps neighbouring rows in different banks.
using Row = uint4[kUnit / 4 + 1];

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

// The fewest bits that a sample takes, and the code that gives them.
struct Choice {
  u32 bits;
  Code code;
};

__device__ inline Choice choose(const uint4* chunk, u32 vectors) {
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
  return {best >> 10, {low(best >> 8, 2), low(best, 8)}};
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

}  // namespace exponent

// NOLINTEND(modernize-avoid-c-arrays, bugprone-implicit-widening-of-multiplication-result)
