// What the kernels share with each other and with the Rust.
#pragma once

// NVRTC has no standard library, and 32-bit indices are faster.
// NOLINTBEGIN(modernize-avoid-c-arrays, bugprone-implicit-widening-of-multiplication-result)

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

constexpr u32 kThreads = 512;
// Strands are unpacked independently, so smaller blocks can spread one launch over a whole GPU.
constexpr u32 kUnpackThreads = 128;
constexpr u32 kWarp = 32;
constexpr u32 kMaxTasks = 64;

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
  u32 variable_len;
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

__device__ inline u32 low(u32 value, u32 bits) { return value & (~0U >> (32 - bits)); }

// NOLINTEND(modernize-avoid-c-arrays, bugprone-implicit-widening-of-multiplication-result)
