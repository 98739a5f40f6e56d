// The element-wise functions of an epilogue's graph. A truth value is 0 or 1.
//
// The _rn intrinsics are never contracted into fused multiply-adds. So each step rounds as torch
// rounds it, and gives the same bits in every kernel configuration.
#pragma once
#include "numbers/bytes.cuh"
#include "ptx/math.cuh"

namespace op {

DEVICE float add(float a, float b) { return __fadd_rn(a, b); }
DEVICE float sub(float a, float b) { return __fsub_rn(a, b); }
DEVICE float mul(float a, float b) { return __fmul_rn(a, b); }
DEVICE float div(float a, float b) { return __fdiv_rn(a, b); }
DEVICE float neg(float x) { return -x; }
DEVICE float abs(float x) { return fabsf(x); }
DEVICE float maximum(float a, float b) { return max_nan(a, b); }
DEVICE float minimum(float a, float b) { return min_nan(a, b); }

DEVICE float eq(float a, float b) { return a == b; }
DEVICE float ne(float a, float b) { return a != b; }
DEVICE float lt(float a, float b) { return a < b; }
DEVICE float le(float a, float b) { return a <= b; }
DEVICE float gt(float a, float b) { return a > b; }
DEVICE float ge(float a, float b) { return a >= b; }
DEVICE float logical_not(float x) { return x == 0; }
DEVICE float logical_and(float a, float b) { return (a != 0) & (b != 0); }
DEVICE float logical_or(float a, float b) { return (a != 0) | (b != 0); }
DEVICE float logical_xor(float a, float b) { return (a != 0) ^ (b != 0); }
DEVICE float where(float condition, float a, float b) { return condition != 0 ? a : b; }

DEVICE float floor(float x) { return floorf(x); }
DEVICE float ceil(float x) { return ceilf(x); }
DEVICE float trunc(float x) { return truncf(x); }
DEVICE float round(float x) { return rintf(x); }

DEVICE float exp(float x) { return expf(x); }
DEVICE float exp2(float x) { return exp2f(x); }
DEVICE float log(float x) { return logf(x); }
DEVICE float log2(float x) { return log2f(x); }
DEVICE float sqrt(float x) { return __fsqrt_rn(x); }
DEVICE float rsqrt(float x) { return rsqrtf(x); }
DEVICE float pow(float x, float y) { return powf(x, y); }
DEVICE float tanh(float x) { return tanhf(x); }
DEVICE float erf(float x) { return erff(x); }

// Four instructions, with a relative error under (4 + |x|) * 2**-23. tanh.approx would save two,
// but keeps no digit of a small result.
DEVICE float sigmoid(float x) {
  constexpr float kLog2E = 1.44269504f;
  return rcp_approx_ftz(add(1, ex2_approx_ftz(mul(x, -kLog2E))));
}
DEVICE float silu(float x) { return mul(x, sigmoid(x)); }

DEVICE float gelu(float x) {
  constexpr float kSqrtHalf = 0.707106781f;
  return mul(mul(x, 0.5f), add(1, erf(mul(x, kSqrtHalf))));
}
// x * (1 + tanh(u)) / 2 is x * sigmoid(2 * u), for u = sqrt(2 / pi) * (x + 0.044715 * x**3).
DEVICE float gelu_tanh(float x) {
  constexpr float kLinear = 1.59576912f, kCubic = 0.044715f * kLinear;
  return mul(x, sigmoid(mul(x, fmaf(mul(x, x), kCubic, kLinear))));
}
DEVICE float hardswish(float x) { return mul(x, __saturatef(mul(add(x, 3), 1.f / 6))); }

// What a store as e4m3 turns into x's code under a static scale, by the steps of quantize/scale.cuh.
// All elements share the reciprocal. A NaN stays one, and so reaches the token's sums.
DEVICE float e4m3_quotient(float x, float scale) {
  const float reciprocal = __frcp_rn(scale), rough = mul(x, reciprocal);
  return fabsf(rough) >= 448 ? rough : fmaf(fmaf(rough, -scale, x), reciprocal, rough);
}

template <class Type>
DEVICE float to(float x) {
  return Type::widen(Type::narrow(x));
}

}  // namespace op
