// The scale of a token or of a group of activations, and the 8-bit codes under it. The bits are
// those of formats/activations.py.
#pragma once
#include "numbers/bytes.cuh"
#include "quantize/sizes.cuh"

class Scale {
  float reciprocal;

 public:
  float value;

  DEVICE Scale(u32 largest_size, const float* static_scale) {
    float size = Input::widen(largest_size);
    if (const float bound = __uint_as_float(kBoundBits); kBoundBits && size > bound) size = bound;
    if constexpr (kStatic) value = size != size ? size : *static_scale;
    else value = max_nan(__fdiv_rn(size, kLargest), 0x1p-126f);
    if constexpr (kPowerOfTwo) {  // any bit of the mantissa carries into the exponent
      if (value < 0x1p127f) value = __uint_as_float(__float_as_uint(value) + 0x7fffff & ~0x7fffff);
    }
    reciprocal = __frcp_rn(value);
  }

  // Takes two pairs of 16-bit values.
  DEVICE u32 encode(u32 first, u32 second) const {
    const float quad[] = {quotient(first), quotient(first >> 16), quotient(second),
                          quotient(second >> 16)};
    return reciprocal > 0 ? Code::pack_nearest(quad) : 0;  // not if it is NaN or infinite
  }

 private:
  // One correction with the exact remainder makes it the correctly rounded one.
  DEVICE float quotient(u16 bits) const {
    const float x = Input::widen(bits), rough = x * reciprocal;
    if constexpr (kStatic || kBoundBits) {
      if (fabsf(rough) >= kLargest) return copysignf(kLargest, x);
    }
    return fmaf(fmaf(rough, -value, x), reciprocal, rough);
  }
};
