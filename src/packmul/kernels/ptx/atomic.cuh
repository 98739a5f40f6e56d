// Words of global memory that several CTAs use at the same time.
#pragma once
#include "ptx/types.cuh"

DEVICE u64 ld_relaxed_gpu(const u64* address) {
  u64 d;
  asm volatile("ld.relaxed.gpu.global.b64 %0, [%1];" : "=l"(d) : "l"(address));
  return d;
}
DEVICE void st_relaxed_gpu(u64* address, u64 a) {
  asm volatile("st.relaxed.gpu.global.b64 [%0], %1;" ::"l"(address), "l"(a));
}

// Both return what the word held before.
DEVICE u64 atom_cas_relaxed_gpu(u64* address, u64 expected, u64 a) {
  u64 d;
  asm volatile("atom.relaxed.gpu.global.cas.b64 %0, [%1], %2, %3;"
               : "=l"(d)
               : "l"(address), "l"(expected), "l"(a));
  return d;
}
DEVICE u64 atom_add_acq_rel_gpu(u64* address, u64 a) {
  u64 d;
  asm volatile("atom.acq_rel.gpu.global.add.u64 %0, [%1], %2;"
               : "=l"(d)
               : "l"(address), "l"(a)
               : "memory");
  return d;
}
