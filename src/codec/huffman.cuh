// The GPU twin of huffman.rs.
#pragma once

#include "types.cuh"

// NOLINTBEGIN(modernize-avoid-c-arrays, bugprone-implicit-widening-of-multiplication-result)

namespace huffman {

constexpr u32 kFormat = 4;
constexpr u32 kLongest = 12;
constexpr u32 kPrefixes = 1 << kLongest;
constexpr u32 kValues = 256;
constexpr u32 kHeld = 3;
constexpr u32 kHeaderWords = kValues / 2 + kThreads / kWarp;
constexpr u32 kFixedLen = 4 * (kHeaderWords + kHeld * kThreads);

// The three parts of a packed chunk.
struct Packed {
  u16* codewords;
  u32* starts;
  u32* streams;
  // Bounds every access to the streams, in case the chunk has changed since its survey.
  u32 capacity;

  __device__ explicit Packed(const Task& task)
      : codewords(reinterpret_cast<u16*>(task.packed)),
        starts(task.packed + kValues / 2),
        streams(task.packed + kHeaderWords),
        capacity(task.packed_len / 4 - kHeaderWords) {}
};

__device__ inline u32 byte_of(uint4 vector, u32 index) {
  const u32 words[] = {vector.x, vector.y, vector.z, vector.w};
  return low(words[index / 4] >> (index % 4 * 8), 8);
}

__device__ inline u32 bits_of(uint4 vector, const u8* lengths) {
  u32 bits = 0;
#pragma unroll
  for (u32 i = 0; i < 16; ++i) {
    bits += lengths[byte_of(vector, i)];
  }
  return bits;
}

__device__ inline u32 distance(u32 a, u32 b) { return a > b ? a - b : b - a; }

struct Sample {
  u32 len;
  // How often the byte that equals this thread's index occurs.
  u32 count;
  bool is_8_bit;
};

__device__ inline Sample take_sample(const uint4* chunk, u32 vectors) {
  // The count at even addresses, above the count at odd ones.
  __shared__ u32 counts[kValues];
  __shared__ u32 contrast;
  __shared__ u32 skew;
  const u32 thread = threadIdx.x;
  const u32 samples = min(vectors, kThreads);
  const u32 len = 16 * samples;
  if (thread < kValues) {
    counts[thread] = 0;
  }
  if (thread == 0) {
    contrast = skew = 0;
  }
  __syncthreads();
  if (thread < samples) {
    const uint4 vector = chunk[thread * vectors / samples + thread % (vectors / samples)];
#pragma unroll
    for (u32 i = 0; i < 16; ++i) {
      atomicAdd(&counts[byte_of(vector, i)], i % 2 == 0 ? 1U << 16 : 1U);
    }
  }
  __syncthreads();
  u32 count = 0;
  if (thread < kValues) {
    const u32 even = counts[thread] >> 16;
    const u32 odd = low(counts[thread], 16);
    count = even + odd;
    atomicAdd(&contrast, distance(even, odd));
    atomicAdd(&skew, distance(count, len / kValues));
  }
  __syncthreads();
  return {len, count, contrast < len / 3 && skew > len / 4};
}

// Queues the byte values by falling `priority`, and then by falling value. Gives the thread of each
// the sum of `prefixes` up to and including its own. The other threads only join the barriers.
__device__ inline u32 running_total(u32 priority, u32 prefixes) {
  struct alignas(8) Entry {
    u32 key;
    u32 prefixes;
  };
  __shared__ Entry entries[kValues];
  const u32 key = priority * kValues + threadIdx.x;
  if (threadIdx.x < kValues) {
    entries[threadIdx.x] = {key, prefixes};
  }
  __syncthreads();
  u32 total = 0;
  if (threadIdx.x < kValues) {
#pragma unroll 8
    for (const Entry entry : entries) {
      total += entry.key >= key ? entry.prefixes : 0;
    }
  }
  __syncthreads();
  return total;
}

// Fills `lengths`, and returns the bits that the sample takes.
__device__ inline u32 find_lengths(const Sample& sample, u8* lengths) {
  __shared__ u32 used;
  __shared__ u32 sample_bits;
  const u32 thread = threadIdx.x;
  const bool has_value = thread < kValues;
  if (thread == 0) {
    used = sample_bits = 0;
  }
  __syncthreads();
  u32 bits = 1;
  while (bits < kLongest && (sample.count << bits) * 15 < sample.len * 16) {
    ++bits;
  }
  u32 taken = has_value ? kPrefixes >> bits : 0;
#pragma unroll 1
  for (u32 round = 0; round < 3; ++round) {
    if (taken != 0) {
      atomicAdd(&used, taken);
    }
    __syncthreads();
    const u32 unused = kPrefixes - used;
    const u32 wanted = has_value && bits > 1 && kPrefixes >> bits <= unused ? kPrefixes >> bits : 0;
    taken = running_total(sample.count << bits, wanted) <= unused ? wanted : 0;
    bits -= taken != 0 ? 1 : 0;
  }
  if (has_value) {
    lengths[thread] = bits;
    atomicAdd(&sample_bits, sample.count * bits);
  }
  __syncthreads();
  return sample_bits;
}

// Gives each lane that `takes` a word the next index from the warp's `cursor`.
__device__ inline u32 next_slot(bool takes, u32& cursor) {
  const u32 takers = __ballot_sync(~0U, takes);
  const u32 slot = cursor + __popc(takers & ((1U << threadIdx.x % kWarp) - 1));
  cursor += __popc(takers);
  return slot;
}

// Funnel shifts read only the lowest five bits of their count, where a table's entry has its
// length. So whole entries serve as counts, and are added to a strand's position in its word.
__device__ inline bool ends_word(u32& position, u32 entries) {
  position = low(low(position, 5) + entries, 6);
  return position >= 32;
}

// Writes the codewords. Each of `codes` gets one in its highest bits, and the length in its lowest.
__device__ inline void assign_codes(const u8* lengths, u16* codewords, u32* codes) {
  const u32 bits = lengths[threadIdx.x % kValues];
  const u32 first = running_total(kLongest - bits, kPrefixes >> bits) - (kPrefixes >> bits);
  if (threadIdx.x < kValues) {
    codewords[threadIdx.x] = first << 4 | bits;
    codes[threadIdx.x] = first << (32 - kLongest) | bits;
  }
}

__device__ inline void pack(const Task& task, u32* counts) {
  __shared__ u8 lengths[kValues];
  __shared__ u32 codes[kValues];
  const Packed packed(task);
  const u32 strand = threadIdx.x;
  const u32 lane = strand % kWarp;
  const u32 vectors = task.len / 16;
  find_lengths(take_sample(task.chunk, vectors), lengths);
  assign_codes(lengths, packed.codewords, codes);

  u32 bits = 0;
#pragma unroll 8
  for (u32 index = strand; index < vectors; index += kThreads) {
    bits += bits_of(task.chunk[index], lengths);
  }
  // NOLINTNEXTLINE(clang-analyzer-security.ArrayBound): a block has kThreads threads.
  counts[strand] = kHeld + bits / 32;
  __syncthreads();
  u32 cursor = 0;
  for (u32 earlier = 0; earlier < strand - lane; ++earlier) {
    cursor += counts[earlier];
  }
  if (lane == 0) {
    packed.starts[strand / kWarp] = cursor;
  }

  u32 slots[kHeld] = {cursor + lane, cursor + kWarp + lane, cursor + 2 * kWarp + lane};
  cursor += kHeld * kWarp;
  u32 older = 0;
  u32 newer = 0;
  u32 position = 0;
  uint4 next = task.chunk[min(strand, vectors - 1)];
  for (u32 index = strand; index - lane < vectors; index += kThreads) {
    const uint4 vector = next;
    next = task.chunk[min(index + kThreads, vectors - 1)];
#pragma unroll
    for (u32 i = 0; i < 16; i += 2) {
      // A lane past the end of the chunk adds codes of no length.
      const u32 a = index < vectors ? codes[byte_of(vector, i)] : 0;
      const u32 b = index < vectors ? codes[byte_of(vector, i + 1)] : 0;
      older = __funnelshift_l(newer, older, a + b);
      newer = __funnelshift_l(b, __funnelshift_l(a, newer, a), b);
      const bool is_full = ends_word(position, a + b);
      const u32 slot = next_slot(is_full, cursor);
      if (is_full && slots[0] < packed.capacity) {
        packed.streams[slots[0]] = __funnelshift_r(newer, older, position);
      }
      slots[0] = is_full ? slots[1] : slots[0];
      slots[1] = is_full ? slots[2] : slots[1];
      slots[2] = is_full ? slot : slots[2];
    }
  }
#pragma unroll
  for (u32 n = 0; n < kHeld; ++n) {
    if (slots[n] < packed.capacity) {
      packed.streams[slots[n]] = n == 0 ? __funnelshift_r(0, newer, position) : 0;
    }
  }
}

// A warp loads this many words of its stream at a time, and takes at most kMostTaken for a vector.
constexpr u32 kBatch = 8 * kWarp;
constexpr u32 kMostTaken = kWarp * 16 * kLongest / 32;
constexpr u32 kRing = 2 * kBatch;

struct Decoder {
  // For each prefix, the byte whose code begins it, above that code's length.
  u16 table[kPrefixes];
  u32 rings[kUnpackThreads / kWarp][kRing];
};

// A warp's stream. It passes through a ring in shared memory, while the next batch is in flight.
class Stream {
 public:
  // Each batch begins at a multiple of 128 bytes, which may be before `start`.
  __device__ Stream(const Packed& packed, u32 start, u32* ring)
      : packed_(packed), ring_(ring), end_(start - (start + kHeaderWords) % kWarp) {
    load();
  }

  // Makes kMostTaken words from `cursor` ready.
  __device__ void reach(u32 cursor) {
    if (static_cast<int>(end_ - cursor) < static_cast<int>(kMostTaken)) {
      __syncwarp();
#pragma unroll
      for (u32 n = 0; n < kBatch / kWarp; ++n) {
        ring_[index(n) % kRing] = batch_[n];
      }
      __syncwarp();
      end_ += kBatch;
      load();
    }
  }

  __device__ u32 operator[](u32 slot) const { return ring_[slot % kRing]; }

 private:
  [[nodiscard]] __device__ u32 index(u32 n) const { return end_ + n * kWarp + threadIdx.x % kWarp; }

  __device__ void load() {
#pragma unroll
    for (u32 n = 0; n < kBatch / kWarp; ++n) {
      batch_[n] = packed_.streams[min(index(n), packed_.capacity - 1)];
    }
  }

  Packed packed_;
  u32* ring_;
  u32 end_;
  u32 batch_[kBatch / kWarp] = {};
};

// The barriers at both ends keep the decoder's memory from the block's previous and next tasks.
__device__ inline void unpack(const Task& task, u32 strand, Decoder& decoder) {
  const Packed packed(task);
  const u32 lane = strand % kWarp;
  const u32 vectors = task.len / 16;
  u32 cursor = packed.starts[strand / kWarp];
  const u32 codewords = task.packed[threadIdx.x];
  static_assert(kValues == 2 * kUnpackThreads);
  Stream stream(packed, cursor, decoder.rings[threadIdx.x / kWarp]);
  __syncthreads();
  for (u32 half = 0; half < 2; ++half) {
    const u32 codeword = low(codewords >> (16 * half), 16);
    const u32 bits = low(codeword, 4);
    const u32 end = min((codeword >> 4) + (kPrefixes >> bits), kPrefixes);
    for (u32 prefix = codeword >> 4; prefix < end; ++prefix) {
      decoder.table[prefix] = (2 * threadIdx.x + half) << 8 | bits;
    }
  }
  __syncthreads();

  stream.reach(cursor);
  u32 held[kHeld] = {stream[cursor + lane], stream[cursor + kWarp + lane],
                     stream[cursor + 2 * kWarp + lane]};
  cursor += kHeld * kWarp;
  u32 position = 0;
  for (u32 index = strand; index - lane < vectors; index += kThreads) {
    stream.reach(cursor);
    u32 words[4] = {};
#pragma unroll
    for (u32 pair = 0; pair < 8; ++pair) {
      const u32 window = __funnelshift_l(held[1], held[0], position);
      const u32 a = decoder.table[window >> (32 - kLongest)];
      const u32 b = decoder.table[__funnelshift_l(0, window, a) >> (32 - kLongest)];
      words[pair / 2] |= (a >> 8 | (b & 0xFF00)) << (pair % 2 * 16);
      const bool is_spent = ends_word(position, a + b);
      const u32 word = stream[next_slot(is_spent && index < vectors, cursor)];
      held[0] = is_spent ? held[1] : held[0];
      held[1] = is_spent ? held[2] : held[1];
      held[2] = is_spent ? word : held[2];
    }
    if (index < vectors) {
      task.chunk[index] = {words[0], words[1], words[2], words[3]};
    }
  }
  __syncthreads();
}

}  // namespace huffman

// NOLINTEND(modernize-avoid-c-arrays, bugprone-implicit-widening-of-multiplication-result)
