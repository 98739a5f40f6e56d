// The backward pass of a gate: turns the gradient of its result into that of the matmul's sums.
// A CTA takes one token, and a thread kPairs pairs of gate and up at a time.
//
// With kRescales the gradient is float16, which it may not fit. A first pass over the row then
// finds its unit: 1, or else the power of two that leaves every element under 2**15.
#pragma once
#include "epilogue/functions.cuh"
#include "ptx/sync.cuh"
#include "ptx/warp.cuh"

// Each function has the name of a gate, and returns its derivatives by gate and by up. A sum at a
// limit counts as within it, as one just under it may have been rounded there.
namespace slopes {

// This is the derivative of x * s, where s is sigmoid(u), and `rate` the derivative of u.
DEVICE float of_weighted(float x, float s, float rate) { return s + x * (s * (1 - s)) * rate; }

DEVICE float2 swiglu(float gate, float up) {
  const float s = op::sigmoid(gate);
  return {of_weighted(gate, s, 1) * up, gate * s};
}

DEVICE float2 geglu(float gate, float up) {
  constexpr float kSqrtHalf = 0.707106781f, kPeak = 0.398942280f;  // 1 / sqrt(2 * pi)
  const float below = 0.5f + 0.5f * op::erf(gate * kSqrtHalf);
  return {(below + gate * kPeak * op::exp(-0.5f * gate * gate)) * up, gate * below};
}

DEVICE float2 tanh_geglu(float gate, float up) {
  constexpr float kLinear = 1.59576912f, kCubic = 0.044715f * kLinear;  // as in op::gelu_tanh
  const float cubic = kCubic * gate * gate, s = op::sigmoid(gate * (kLinear + cubic));
  return {of_weighted(gate, s, kLinear + 3 * cubic) * up, gate * s};
}

DEVICE float2 reglu(float gate, float up) { return {gate > 0 ? up : 0, op::maximum(gate, 0)}; }

DEVICE float2 clamped_swiglu(float gate, float up) {
  const float low = op::minimum(gate, kLimit), s = op::sigmoid(low * kAlpha);
  const float factor = op::minimum(op::maximum(up, -kLimit), kLimit) + 1;
  return {gate > kLimit ? 0 : of_weighted(low, s, kAlpha) * factor,
          op::abs(up) > kLimit ? 0 : low * s};
}

}  // namespace slopes

// What a thread loads or stores at a time, in accesses of up to 16 bytes. If kPairs is 1, only its
// elements need be aligned.
template <class Type, int kCount, int kBytes = kCount * sizeof(typename Type::Bits)>
struct alignas(kPairs == 1 ? kBytes / kCount : kBytes < 16 ? kBytes : 16) Packet {
  typename Type::Bits bits[kCount];
};

// `at` counts packets, from the first token's.
DEVICE void differentiate(const GateGradient& job, i64 at, float (&gradients)[2 * kPairs]) {
  const auto sums = reinterpret_cast<const Packet<Sum, 2 * kPairs>*>(job.sums)[at];
  const auto dy = reinterpret_cast<const Packet<Result, kPairs>*>(job.dy)[at];
#pragma unroll
  for (int i = 0; i < kPairs; ++i) {
    const float gate = Sum::widen(sums.bits[2 * i]), up = Sum::widen(sums.bits[2 * i + 1]);
    const float2 slope = slopes::GATE(gate, up);
    gradients[2 * i] = Result::widen(dy.bits[i]) * slope.x;
    gradients[2 * i + 1] = Result::widen(dy.bits[i]) * slope.y;
  }
}

// An infinite gradient gives an infinite unit, so a loss scaler still sees it.
DEVICE float unit_of_row(const GateGradient& job, i64 row) {
  constexpr float kTop = 0x1p14f;  // numbers under twice this round to a finite float16
  float largest = kTop, gradients[2 * kPairs];
  for (u32 packet = threadIdx.x; packet < job.row_packets; packet += blockDim.x) {
    differentiate(job, row + packet, gradients);
#pragma unroll
    for (float gradient : gradients) largest = fmaxf(largest, fabsf(gradient));
  }
  // As bits, positive floats compare like integers.
  const u32 of_row = largest_in_cta(__float_as_uint(largest));
  return __uint_as_float(of_row & 0x7f800000) / kTop;  // drops the mantissa
}

extern "C" __global__ void __launch_bounds__(kMaxThreads)
    packmul_gate_gradient(const __grid_constant__ GateGradient job) {
  const i64 row = i64(blockIdx.x) * job.row_packets;
  griddepcontrol_wait();
  griddepcontrol_launch_dependents();

  float scale = 1;
  if constexpr (kRescales) {
    const float unit = unit_of_row(job, row);
    if (threadIdx.x == 0) job.units[blockIdx.x] = unit;
    scale = 1 / unit;
  }
  for (u32 packet = threadIdx.x; packet < job.row_packets; packet += blockDim.x) {
    float gradients[2 * kPairs];
    differentiate(job, row + packet, gradients);
    Packet<Gradient, 2 * kPairs> rounded;
#pragma unroll
    for (int i = 0; i < 2 * kPairs; ++i) rounded.bits[i] = Gradient::narrow(gradients[i] * scale);
    reinterpret_cast<decltype(rounded)*>(job.dsums)[row + packet] = rounded;
  }
}
