// The one-byte types of activations, operands and outputs, like those in ptx/types.cuh.
#pragma once
#include "ptx/math.cuh"

// The code of the nearest 8-bit float to `size`, which is finite and not negative.
template <int kMantissaBits, int kBias>
DEVICE u32 nearest_code(float size) {
  constexpr int kDropped = 23 - kMantissaBits;
  constexpr u32 kSmallestNormal = (128 - kBias) << 23;
  // Beside this power of two, fp32 keeps exactly the bits that the small type has.
  const u32 exponent = max(__float_as_uint(size) & 0x7f800000, kSmallestNormal);
  const float large = __uint_as_float(exponent + (kDropped << 23));
  const float rounded = __fsub_rn(__fadd_rn(size, large), large);
  // Scaling by 2**(kBias - 127) moves the exponent's bias, and lines up the two subnormal ranges.
  return __float_as_uint(__fmul_rn(rounded, __uint_as_float(kBias << 23))) >> kDropped;
}

DEVICE u32 sign_in_byte(float value) { return __float_as_uint(value) >> 24 & 0x80; }

// It has no infinity, so it saturates at 448. Unlike a scale, it may be NaN.
struct F8E4M3 {
  using Bits = u8;
  static DEVICE float widen(u8 bits) {
    return (bits & 0x7f) == 0x7f ? __uint_as_float(0x7fffffff) : E4M3::widen(bits);
  }
#if __CUDA_ARCH__ >= 890
  static DEVICE u32 pack(float low, float high) { return cvt_satfinite_e4m3x2(low, high); }
  static DEVICE u8 narrow(float value) { return pack(value, 0); }
  static DEVICE u32 pack_nearest(const float (&v)[4]) {
    return pack(v[0], v[1]) | pack(v[2], v[3]) << 16;
  }
#else
  static DEVICE u8 narrow(float value) {
    const u32 code = nearest_code<3, 7>(fminf(fabsf(value), 448));
    return value != value ? 0x7f : sign_in_byte(value) | code;
  }
  static DEVICE u32 pack_nearest(const float (&v)[4]) {
    return narrow(v[0]) | narrow(v[1]) << 8 | narrow(v[2]) << 16 | narrow(v[3]) << 24;
  }
#endif
};

// The upper half of an fp16. The hardware's conversion would saturate, where torch overflows.
struct F8E5M2 {
  using Bits = u8;
  static DEVICE float widen(u8 bits) { return F16::widen(bits << 8); }
  static DEVICE u8 narrow(float value) {
    const u32 code = nearest_code<2, 15>(fminf(fabsf(value), 0x1p16f));  // 2**16 gives infinity's
    return value != value ? 0x7f : sign_in_byte(value) | code;
  }
};

// Two to a byte, the earlier in the low nibble.
struct F4E2M1 {
  using Bits = u8;
};

// Integers round towards zero.
template <class Integer>
struct Byte {
  using Bits = u8;
  static DEVICE float widen(u8 bits) { return int(Integer(bits)); }
  static DEVICE u8 narrow(float value) { return __float2int_rz(value); }
};
using U8 = Byte<u8>;

struct S8 : Byte<signed char> {
  static DEVICE u32 pack_nearest(const float (&v)[4]) {
    const u32 high = cvt_pack_sat_s8(__float2int_rn(v[2]), __float2int_rn(v[3]), 0);
    return cvt_pack_sat_s8(__float2int_rn(v[0]), __float2int_rn(v[1]), high);
  }
};

struct Bool {
  using Bits = u8;
  static DEVICE float widen(u8 bits) { return bits != 0; }
  static DEVICE u8 narrow(float value) { return value != 0; }
};
