// The GPU twin of this folder's Rust, which documents the formats. Each chunk gets kThreads
// threads.
//
// The core embeds kernels.ptx, which scripts/compile_kernels.py makes from this file and rows.cu.

#include "exponent.cuh"
#include "huffman.cuh"

// NOLINTBEGIN(modernize-avoid-c-arrays, bugprone-implicit-widening-of-multiplication-result)

// This many blocks, with four loads in flight in each thread, keep a PCIe 5 link full.
constexpr u32 kPullBlocks = 8;

// If the result is the Huffman code, `lengths` has its lengths.
__device__ inline Code choose_code(const uint4* chunk, u32 vectors, u8* lengths) {
  const exponent::Choice best = exponent::choose(chunk, vectors);
  const huffman::Sample sample = huffman::take_sample(chunk, vectors);
  if (!sample.is_8_bit) {
    return best.code;
  }
  const u32 fixed = 8 * huffman::kFixedLen * min(vectors, kThreads) / vectors;
  const u32 bits = huffman::find_lengths(sample, lengths);
  return bits + fixed < best.bits ? Code{huffman::kFormat, 0} : best.code;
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
  // The four parts of the digest, then the variable length, then threads that saw the pattern
  // broken.
  __shared__ u64 totals[6][kThreads];
  __shared__ u8 lengths[256];
  const u32 thread = threadIdx.x;
  const Chunk chunk = chunks[blockIdx.x];
  const u32 vectors = chunk.len / 16;
  const Code code = chunk.pack != 0 ? choose_code(chunk.start, vectors, lengths) : Code{0, 0};
  const uint4 first = chunk.start[0];

  u64 digest[4] = {};
  // The escapes of this strand, or the bits of its Huffman codes.
  u32 cost = 0;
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
        exponent::with_format(code.format,
                              [&](auto format) { cost += format.escapes(v, code.base); });
        if (code.format == huffman::kFormat) {
          cost += huffman::bits_of(v, lengths);
        }
        if (chunk.fingerprint != 0) {
          add_to_digest(digest, v, key + index);
        }
      }
    }
  }

  for (u32 pass = 0; pass < 4; ++pass) {
    totals[pass][thread] = digest[pass];
  }
  totals[4][thread] = code.format == huffman::kFormat ? cost / 32 * 4 : cost;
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

extern "C" __global__ void __launch_bounds__(kThreads) tms_pack(const Tasks tasks) {
  __shared__ u32 counts[kThreads];
  const Task task = tasks.at[blockIdx.x];
  exponent::with_format(task.code.format,
                        [&](auto format) { exponent::pack<decltype(format)>(task, counts); });
  if (task.code.format == huffman::kFormat) {
    huffman::pack(task, counts);
  }
}

// Unpacks one strand. All the threads of a block call this together, for neighbouring strands of
// one task, and may go straight on to another task.
__device__ inline void unpack_task(const Task& task, u32 strand) {
  __shared__ union {
    exponent::Row rows[kUnpackThreads];
    huffman::Decoder decoder;
  } shared;
  exponent::with_format(task.code.format, [&](auto format) {
    exponent::unpack<decltype(format)>(task, strand, shared.rows + threadIdx.x / kWarp * kWarp);
  });
  if (task.code.format == huffman::kFormat) {
    huffman::unpack(task, strand, shared.decoder);
  } else if (task.code.format == 0) {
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

// Does one thread's part of a copy that `Threads` share. Both sides are padded to a whole vector.
template <u32 Threads = kThreads>
__device__ inline void copy_vectors(const void* from, u64 len, void* to, u32 thread) {
  const u32 count = (len + 15) / 16;
  for (u32 index = thread; index < count; index += 4 * Threads) {
    uint4 vectors[4] = {};
#pragma unroll
    for (u32 n = 0; n < 4; ++n) {
      if (index + n * Threads < count) {
        vectors[n] = static_cast<const uint4*>(from)[index + n * Threads];
      }
    }
#pragma unroll
    for (u32 n = 0; n < 4; ++n) {
      if (index + n * Threads < count) {
        static_cast<uint4*>(to)[index + n * Threads] = vectors[n];
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(kThreads)
    tms_pull(const uint4* start, const uint4* end, uint4* to) {
  copy_vectors<kPullBlocks * kThreads>(start, (end - start) * sizeof(uint4), to,
                                       blockIdx.x * kThreads + threadIdx.x);
}

// NOLINTEND(modernize-avoid-c-arrays, bugprone-implicit-widening-of-multiplication-result)
