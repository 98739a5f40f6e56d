// Loads and stores. A `u32` address lies in shared memory.
#pragma once
#include "ptx/types.cuh"

extern __shared__ __align__(1024) u8 dynamic_shared[];

DEVICE u32 shared_base() { return u32(__cvta_generic_to_shared(dynamic_shared)); }

// Shared loads are volatile only to keep their place between the barrier operations around them.

DEVICE void ld_shared_b16(u32* d, u32 address) {
  asm volatile("ld.shared.u16 %0, [%1];" : "=r"(d[0]) : "r"(address));
}
DEVICE void ld_shared_b32(u32* d, u32 address) {
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(d[0]) : "r"(address));
}
DEVICE void ld_shared_b64(u32* d, u32 address) {
  asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(d[0]), "=r"(d[1]) : "r"(address));
}
DEVICE void ld_shared_b128(u32* d, u32 address) {
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3])
               : "r"(address));
}
DEVICE float4 ld_shared_f32x4(u32 address) {
  float4 d;
  asm volatile("ld.shared.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(d.x), "=f"(d.y), "=f"(d.z), "=f"(d.w)
               : "r"(address));
  return d;
}

// Lane i gives the address of row i % 8 of matrix i / 8.
DEVICE void ldmatrix_x4(u32* d, u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3])
               : "r"(address));
}
DEVICE void ldmatrix_x4_trans(u32 (&d)[4], u32 address) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(d[0]), "=r"(d[1]), "=r"(d[2]), "=r"(d[3])
               : "r"(address));
}

DEVICE void st_shared_b32(u32 address, u32 value) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(value));
}
DEVICE void st_shared_b64(u32 address, const u32* a) {
  asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(address), "r"(a[0]), "r"(a[1]));
}
DEVICE void st_shared_splat_b128(u32 address, u32 value) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %1, %1, %1};" ::"r"(address), "r"(value));
}
DEVICE void st_shared_f32x2(u32 address, float2 pair) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(address), "f"(pair.x), "f"(pair.y));
}
DEVICE void st_shared_f32x4(u32 address, float4 a) {
  asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(address), "f"(a.x), "f"(a.y),
               "f"(a.z), "f"(a.w));
}

// The same address in another CTA of the cluster.
DEVICE u32 mapa(u32 address, int rank) {
  u32 d;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(d) : "r"(address), "r"(rank));
  return d;
}
DEVICE float4 ld_shared_cluster_f32x4(u32 address) {
  float4 d;
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
               : "=f"(d.x), "=f"(d.y), "=f"(d.z), "=f"(d.w)
               : "r"(address));
  return d;
}

// Global loads that stay where they are written: after the PDL wait that makes them legal,
// and well before their first use.

DEVICE void ld_global(u16& d, const u16* address) {
  asm volatile("ld.global.b16 %0, [%1];" : "=h"(d) : "l"(address));
}
DEVICE void ld_global(u32& d, const u32* address) {
  asm volatile("ld.global.b32 %0, [%1];" : "=r"(d) : "l"(address));
}
DEVICE void ld_global(float& d, const float* address) {
  asm volatile("ld.global.f32 %0, [%1];" : "=f"(d) : "l"(address));
}
DEVICE void ld_global(float2& d, const float* address) {
  asm volatile("ld.global.v2.f32 {%0, %1}, [%2];" : "=f"(d.x), "=f"(d.y) : "l"(address));
}
