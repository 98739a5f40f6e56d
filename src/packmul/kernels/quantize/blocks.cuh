// Rounds 16-bit activations to MXFP8, MXFP4 or NVFP4, bit for bit like formats/block_scaled.py.
//
// A CTA takes one token, and a thread eight values at a time, so two or four lanes
// share a scale. NVFP4 first needs the token's largest value: a thread keeps its first kHeld
// vectors in registers meanwhile, and reads any others twice.
//
// It writes codes, and scales as the matmul's loader wants them (params.cuh). With kWidens it
// writes each code times its scale in bf16 instead, which is exact, for the 16-bit pipelines.
#pragma once
#include "numbers/block_scaled.cuh"
#include "ptx/global.cuh"
#include "ptx/sync.cuh"
#include "quantize/vectors.cuh"

constexpr int kScaleLanes = kHasOuter ? 2 : 4;
constexpr int kVectorBytes = kWidens ? 16 : kCodeBits;  // that are written
constexpr u32 kTileVectors = 16;  // scales are padded to whole k-tiles

// NVFP4's second level.
struct Outer {
  float value = 1, reciprocal = 1;

  Outer() = default;
  DEVICE Outer(u32 largest_size, const float* static_scale) {
    const float size = Input::widen(largest_size);
    if constexpr (kStatic) value = size != size ? size : *static_scale;
    else value = max_nan(__fdiv_rn(size, kLargest * 448), 0x1p-126f);
    reciprocal = min_nan(__frcp_rn(value), 0x1p126f);
  }
};

// The scale of 16 or 32 values.
struct Scale {
  u32 code;
  float value, reciprocal;
  bool is_finite;  // if not, all codes are 0

  DEVICE Scale(u32 largest_size, const Outer& outer) {
    const float size = Input::widen(largest_size);
    if constexpr (kHasOuter) {
      is_finite = outer.reciprocal > 0;
      code = is_finite ? F8E4M3::narrow(size * outer.reciprocal * (1 / kLargest)) : 0;
      value = E4M3::widen(code);
      reciprocal = code ? __frcp_rn(value) : 0;
    } else {
      const u32 bits = __float_as_uint(size);
      is_finite = bits < 0x7f800000;
      code = is_finite ? max(int(bits + kExponentOffset) >> 23, 0) : 0xff;
      value = BF16::widen(scale_to_bf16<false>(code));
      reciprocal = __uint_as_float(254 - code << 23);
    }
  }
};

DEVICE u32 pack_nibbles(const float (&steps)[8]) {
  if constexpr (kConvertsFp4) return cvt_satfinite_e2m1x8(steps);
  u32 word = 0;
#pragma unroll
  for (int i = 0; i < 8; ++i)
    word |= (sign_in_byte(steps[i]) >> 4 | nearest_code<1, 1>(fminf(fabsf(steps[i]), 6))) << 4 * i;
  return word;
}

DEVICE void encode(Vector vector, const Outer& outer, const Scale& scale, u32 (&words)[4]) {
  if (!scale.is_finite) vector = {};
  const float first = scale.is_finite ? outer.reciprocal : 0;
  const float second = scale.is_finite ? scale.reciprocal : 0;
  float steps[8];
#pragma unroll
  for (int i = 0; i < 8; ++i) steps[i] = (kHasOuter ? vector[i] * first : vector[i]) * second;

  if constexpr (kWidens) {
#pragma unroll
    for (float& step : steps) {
      if constexpr (kClips) step = fminf(fmaxf(step, -kLargest), kLargest);
      step = Code::nearest_value(step) * scale.value;
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = BF16::pack(steps[2 * i], steps[2 * i + 1]);
  } else if constexpr (kCodeBits == 4) {
    words[0] = pack_nibbles(steps);
  } else {
    words[0] = F8E4M3::pack_nearest({steps[0], steps[1], steps[2], steps[3]});
    words[1] = F8E4M3::pack_nearest({steps[4], steps[5], steps[6], steps[7]});
  }
}

extern "C" __global__ void __launch_bounds__(1024)
    packmul_quantize_blocks(const __grid_constant__ Quantizing job) {
  const u32 token = blockIdx.x, sweep = kHeld * blockDim.x;
  const u8* x = job.x + token * job.x_pitch;
  u8* codes = job.codes + token * job.code_pitch;
  auto load = [&](Vector (&vectors)[kHeld], u32 first) {
#pragma unroll
    for (u32 i = 0, at = first + threadIdx.x; i < kHeld; ++i, at += blockDim.x) {
      vectors[i] = {};
      ld_global_if<16, false>(at < job.vectors, vectors[i].pairs, x + 16ll * at);
    }
  };
  griddepcontrol_wait();
  release_matmul();  // not sooner, or the matmul's CTAs land unevenly

  Vector vectors[kHeld];
  Outer outer;
  if constexpr (kHasOuter) {
    u32 sizes = 0;
    for (u32 first = (job.vectors - 1) / sweep * sweep;; first -= sweep) {
      load(vectors, first);
#pragma unroll
      for (const Vector& vector : vectors) sizes = vector.largest_sizes(sizes);
      if (first == 0) break;
    }
    outer = Outer(largest_in_cta(larger_half(sizes)), job.static_scale);
    if (threadIdx.x == 0) job.scales[token] = outer.value;
  }

  const u32 scale_vectors = (job.vectors + kTileVectors - 1) / kTileVectors * kTileVectors;
  for (u32 first = 0; first < job.vectors; first += sweep) {  // a sweep is whole k-tiles
    if (first > 0 || !kHasOuter) load(vectors, first);
#pragma unroll
    for (u32 i = 0, at = first + threadIdx.x; i < kHeld; ++i, at += blockDim.x) {
      const u32 size = largest_in_lanes<kScaleLanes>(larger_half(vectors[i].largest_sizes(0)));
      const Scale scale(size, outer);
      u32 words[4];
      encode(vectors[i], outer, scale, words);
      st_global_if<kVectorBytes>(at < job.code_vectors, codes + i64(kVectorBytes) * at, words);
      if constexpr (!kWidens) {
        const u32 index = at / kScaleLanes;
        float* word = job.scales + u64(kHasOuter + index / 4) * gridDim.x + token;
        st_global_if<1>(at % kScaleLanes == 0 && at < scale_vectors,
                        reinterpret_cast<u8*>(word) + index % 4, &scale.code);
      }
    }
  }
}
