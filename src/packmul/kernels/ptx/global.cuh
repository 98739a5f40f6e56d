// Predicated loads and stores of global memory. A branch around each would keep ptxas from
// interleaving the arithmetic between them.
#pragma once
#include "ptx/types.cuh"

// Runs `instruction` unless operand number `flag` is zero.
#define PREDICATED(flag, instruction) \
  "{\n.reg .pred p;\nsetp.ne.u32 p, %" #flag ", 0;\n@p " instruction "\n}"

// What is read only once should leave the caches first.
template <bool kOnce>
constexpr char kCacheHint[] = "";
template <>
constexpr char kCacheHint<true>[] = ".cs";

// Leaves `d` as it is unless `wanted`. Less than a word is extended with zeros.
template <int kBytes, bool kOnce>
DEVICE void ld_global_if(u32 wanted, u32* d, const void* address) {
  if constexpr (kBytes <= 4) {
    asm volatile(PREDICATED(1, "ld.global%3.u%4 %0, [%2];")
                 : "+r"(d[0])
                 : "r"(wanted), "l"(address), "C"(kCacheHint<kOnce>), "n"(8 * kBytes));
  } else if constexpr (kBytes == 8) {
    asm volatile(PREDICATED(2, "ld.global%4.v2.u32 {%0, %1}, [%3];")
                 : "+r"(d[0]), "+r"(d[1])
                 : "r"(wanted), "l"(address), "C"(kCacheHint<kOnce>));
  } else {
    static_assert(kBytes == 16);
    asm volatile(PREDICATED(4, "ld.global%6.v4.u32 {%0, %1, %2, %3}, [%5];")
                 : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
                 : "r"(wanted), "l"(address), "C"(kCacheHint<kOnce>));
  }
}

template <int kBytes>
DEVICE void st_global_if(u32 wanted, void* address, const u32* a) {
  if constexpr (kBytes <= 4) {
    asm volatile(PREDICATED(0, "st.global.u%3 [%1], %2;") ::"r"(wanted), "l"(address), "r"(a[0]),
                 "n"(8 * kBytes));
  } else if constexpr (kBytes == 8) {
    asm volatile(PREDICATED(0, "st.global.v2.b32 [%1], {%2, %3};") ::"r"(wanted), "l"(address),
                 "r"(a[0]), "r"(a[1]));
  } else {
    static_assert(kBytes == 16);
    asm volatile(PREDICATED(0, "st.global.v4.b32 [%1], {%2, %3, %4, %5};") ::"r"(wanted),
                 "l"(address), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]));
  }
}

DEVICE void prefetch_global_l2(u64 address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Stores four floats as a `Type` of types.cuh. With kAligned, all four are wanted and their address
// is aligned to their size, so one instruction does it. Otherwise only the first `count` are.
template <class Type, bool kAligned>
DEVICE void st_global_rounded(typename Type::Bits* address, float4 a, u32 count) {
  if constexpr (!kAligned) {
    const float values[] = {a.x, a.y, a.z, a.w};
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (i < count) address[i] = Type::narrow(values[i]);
  } else if constexpr (sizeof(*address) == 4) {
    *reinterpret_cast<float4*>(address) = a;
  } else {
    *reinterpret_cast<uint2*>(address) = {Type::pack(a.x, a.y), Type::pack(a.z, a.w)};
  }
}
