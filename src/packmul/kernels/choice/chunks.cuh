// A row of scores lies in chunks of 256 tokens, which a warp writes and reads as two float4 a lane.
#pragma once
#include "ptx/warp.cuh"

constexpr int kLaneTokens = 8;
static_assert(kChunkTokens == 32 * kLaneTokens);

DEVICE u32 token_of(u32 chunk, int lane, int i) { return chunk * kChunkTokens + 32 * i + lane; }

DEVICE float infinity() { return __uint_as_float(0x7f800000); }

// Returns an integer that sorts as the number does.
DEVICE u32 ordered(float value) {
  const u32 bits = __float_as_uint(value);
  return bits >> 31 ? ~bits : bits | 1u << 31;
}

DEVICE float from_ordered(u32 key) { return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key); }
