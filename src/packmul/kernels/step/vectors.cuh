// Four adjacent values of a row, as the step's kernels hold them. `Input` is the model's type.
#pragma once
#include "ptx/global.cuh"

// As they lie in memory. A load's latency is not paid until `values` is called.
struct Four {
  u32 words[2] = {};

  DEVICE void load_if(bool wanted, const Input::Bits* address) {
    ld_global_if<8, false>(wanted, words, address);
  }
  DEVICE void store_if(bool wanted, Input::Bits* address) const {
    st_global_if<8>(wanted, address, words);
  }
  DEVICE float4 values() const {
    return {Input::widen(words[0]), Input::widen(words[0] >> 16), Input::widen(words[1]),
            Input::widen(words[1] >> 16)};
  }
};

DEVICE Four rounded(float4 a) { return {{Input::pack(a.x, a.y), Input::pack(a.z, a.w)}}; }

DEVICE float4 splat(float a) { return {a, a, a, a}; }
DEVICE float4 operator+(float4 a, float4 b) { return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w}; }
DEVICE float4 operator-(float4 a, float4 b) { return {a.x - b.x, a.y - b.y, a.z - b.z, a.w - b.w}; }
DEVICE float4 operator*(float4 a, float4 b) { return {a.x * b.x, a.y * b.y, a.z * b.z, a.w * b.w}; }
DEVICE float dot(float4 a, float4 b) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w; }

// Over the lanes whose numbers differ only in the bits from kFirst up to, but without, kEnd.
template <int kFirst, int kEnd>
DEVICE float sum_of_lanes(float value) {
#pragma unroll
  for (int bit = kFirst; bit < kEnd; bit *= 2) value += __shfl_xor_sync(~0u, value, bit);
  return value;
}
