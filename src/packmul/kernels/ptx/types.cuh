// The basic number types, with their conversions and packed arithmetic.
// No CUDA header is included anywhere, which keeps compiling under a second.
#pragma once

#define DEVICE __device__ __forceinline__

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;
using i64 = long long;

__host__ __device__ constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }

// `kFirst ? a : b`, for two types that have nothing in common.
template <bool kFirst, class A, class B>
DEVICE auto choose(A a, B b) {
  if constexpr (kFirst) return a;
  else return b;
}

// The three floating-point types, as raw bits. A `u32` operand is a pair of 16-bit values.

#define BINARY_OPERATION(name, instruction)                     \
  static DEVICE u32 name(u32 a, u32 b) {                        \
    u32 d;                                                      \
    asm(instruction " %0, %1, %2;" : "=r"(d) : "r"(a), "r"(b)); \
    return d;                                                   \
  }

struct F32 {
  using Bits = u32;
  static DEVICE float widen(u32 bits) { return __uint_as_float(bits); }
  static DEVICE u32 narrow(float value) { return __float_as_uint(value); }
};

struct F16 {
  using Bits = u16;
  static DEVICE float widen(u16 bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
  static DEVICE u32 pack(float low, float high) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
  static DEVICE u16 narrow(float value) { return pack(value, value); }
  static DEVICE u32 fma(u32 a, u32 b, u32 c) {
    u32 d;
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
    return d;
  }
  BINARY_OPERATION(sub, "sub.rn.f16x2")
  BINARY_OPERATION(mul, "mul.rn.f16x2")
  BINARY_OPERATION(max_nan, "max.NaN.f16x2")
};

struct BF16 {
  using Bits = u16;
  static DEVICE float widen(u16 bits) { return __uint_as_float(u32(bits) << 16); }
  static DEVICE u32 pack(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
  }
  static DEVICE u16 narrow(float value) { return pack(value, value); }
  static DEVICE u32 fma(u32 a, u32 b, u32 c) {
    u32 d;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
    return d;
  }
  BINARY_OPERATION(max_nan, "max.NaN.bf16x2")
#if __CUDA_ARCH__ >= 900
  BINARY_OPERATION(sub, "sub.rn.bf16x2")
  BINARY_OPERATION(mul, "mul.rn.bf16x2")
#else  // fma is the only bf16 arithmetic before sm90
  static DEVICE u32 sub(u32 a, u32 b) { return fma(b, 0xbf80bf80 /* -1 */, a); }
  static DEVICE u32 mul(u32 a, u32 b) { return fma(a, b, 0x80008000 /* -0 */); }
#endif
};

// The types that only scales have.

struct I8 {
  static DEVICE float widen(u8 bits) { return static_cast<signed char>(bits); }
};

struct E4M3 {
  static DEVICE float widen(u8 bits) {  // as an fp32 whose exponent has the wrong bias
    return __uint_as_float(u32(bits & 0x80) << 24 | u32(bits & 0x7f) << 20) * 0x1p120f;
  }
};

struct E8M0 {
  static DEVICE float widen(u8 bits) { return bits ? __uint_as_float(u32(bits) << 23) : 0x1p-127f; }
};
