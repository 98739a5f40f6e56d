// Predicated loads and stores of global memory. A branch around each would keep ptxas from
// interleaving the arithmetic between them.
#pragma once
#include "ptx/types.cuh"

// Runs `instruction` unless operand number `flag` is zero.
#define PREDICATED(flag, instruction) \
  "{\n.reg .pred p;\nsetp.ne.u32 p, %" #flag ", 0;\n@p " instruction "\n}"

// Leaves `d` as it is unless `wanted`. Less than a word is extended with zeros.
template <int kBytes>
DEVICE void ld_global_if(u32 wanted, u32* d, const void* address) {
  if constexpr (kBytes == 1) {
    asm volatile(PREDICATED(1, "ld.global.u8 %0, [%2];") : "+r"(d[0]) : "r"(wanted), "l"(address));
  } else if constexpr (kBytes == 2) {
    asm volatile(PREDICATED(1, "ld.global.u16 %0, [%2];") : "+r"(d[0]) : "r"(wanted), "l"(address));
  } else if constexpr (kBytes == 4) {
    asm volatile(PREDICATED(1, "ld.global.b32 %0, [%2];") : "+r"(d[0]) : "r"(wanted), "l"(address));
  } else if constexpr (kBytes == 8) {
    asm volatile(PREDICATED(2, "ld.global.v2.b32 {%0, %1}, [%3];")
                 : "+r"(d[0]), "+r"(d[1])
                 : "r"(wanted), "l"(address));
  } else {
    static_assert(kBytes == 16);
    asm volatile(PREDICATED(4, "ld.global.v4.b32 {%0, %1, %2, %3}, [%5];")
                 : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
                 : "r"(wanted), "l"(address));
  }
}

template <int kBytes>
DEVICE void st_global_if(u32 wanted, void* address, const u32* a) {
  if constexpr (kBytes == 1) {
    asm volatile(PREDICATED(0, "st.global.u8 [%1], %2;") ::"r"(wanted), "l"(address), "r"(a[0]));
  } else if constexpr (kBytes == 2) {
    asm volatile(PREDICATED(0, "st.global.u16 [%1], %2;") ::"r"(wanted), "l"(address), "r"(a[0]));
  } else if constexpr (kBytes == 4) {
    asm volatile(PREDICATED(0, "st.global.b32 [%1], %2;") ::"r"(wanted), "l"(address), "r"(a[0]));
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
