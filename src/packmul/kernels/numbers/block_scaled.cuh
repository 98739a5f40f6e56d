// The codes and scales of block-scaled formats, for GPUs whose tensor cores cannot read them.
#pragma once
#include "numbers/bytes.cuh"

template <int kBits, int kMantissaBits>
struct SmallFloat {
  static constexpr int kBias = (1 << kBits - kMantissaBits - 2) - 1;

  // The codes at the bottom of each half. With its bits in the right places a small float is a
  // bf16, subnormals included, that is too small by the gap between the two biases.
  static DEVICE u32 to_bf16(u32 codes) {
    constexpr u32 kMask = 0x10001 * ((1 << kBits - 1) - 1);
    u32 sizes = (codes & kMask) << 7 - kMantissaBits;
    if constexpr (kBits == 8 && kMantissaBits == 3)  // all ones is NaN, and only that carries
      sizes |= ((codes & kMask) + 0x10001 >> 7 & 0x10001) * 0x7fc0;
    return BF16::mul(codes << 16 - kBits & 0x80008000 | sizes, 0x10001 * (254 - kBias << 7));
  }

  // Of the nearest code, for a number within their range. See `nearest_code`.
  static DEVICE float nearest_value(float number) {
    const u32 exponent = max(__float_as_uint(number) & 0x7f800000, 128 - kBias << 23);
    const float large = __uint_as_float(exponent + (23 - kMantissaBits << 23));
    return copysignf(__fsub_rn(__fadd_rn(fabsf(number), large), large), number);
  }
};

// Of an unsigned e4m3 or an e8m0. The two ends of e8m0, 2**-127 and NaN, need a bit of mantissa.
template <bool kE4M3>
DEVICE u32 scale_to_bf16(u8 bits) {
  if constexpr (kE4M3) return BF16::narrow(F8E4M3::widen(bits & 0x7f));
  else return bits << 7 | (bits == 0 || bits == 0xff) << 6;
}
