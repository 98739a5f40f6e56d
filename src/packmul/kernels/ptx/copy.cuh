// Asynchronous copies between global and shared memory: cp.async, and TMA with or without a map.
#pragma once
#include "ptx/types.cuh"

struct alignas(64) TensorMap {
  u64 opaque[16];
};

DEVICE u64 createpolicy_evict_first() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}
DEVICE u64 createpolicy_evict_normal() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
  return policy;
}

// Copies 16 bytes.
DEVICE void cp_async(u32 destination, const void* source) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(destination), "l"(source)
               : "memory");
}
// With `zeros` it writes those, and reads nothing.
DEVICE void cp_async_if(u32 wanted, u32 destination, const void* source, u32 zeros) {
  asm volatile(
      "{\n.reg .pred p, zeros;\nsetp.ne.u32 p, %0, 0;\nsetp.ne.u32 zeros, %3, 0;\n"
      "@p cp.async.cg.shared.global [%1], [%2], 16, zeros;\n}" ::"r"(wanted),
      "r"(destination), "l"(source), "r"(zeros)
      : "memory");
}
DEVICE void cp_async_b32_if(u32 wanted, u32 destination, const void* source) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.u32 p, %0, 0;\n@p cp.async.ca.shared.global [%1], [%2], 4;\n}" ::
          "r"(wanted), "r"(destination), "l"(source)
      : "memory");
}
// Arrives once this thread's earlier cp.async have landed.
DEVICE void cp_async_mbarrier_arrive(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}
DEVICE void cp_async_commit_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int kPending>
DEVICE void cp_async_wait_group() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}
DEVICE void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// On sm120, a TMA copy that might go to another CTA compiles to a call into the driver, which
// also makes ptxas ignore setmaxnreg.
#if __CUDA_ARCH__ >= 1200
#define OWN_SHARED "shared::cta"
#else
#define OWN_SHARED "shared::cluster"
#endif

DEVICE void cp_async_bulk(u32 destination, const void* source, u32 bytes, u32 barrier, u64 policy) {
  asm volatile(
      "cp.async.bulk." OWN_SHARED ".global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(destination),
      "l"(source), "r"(bytes), "r"(barrier), "l"(policy)
      : "memory");
}

DEVICE void cp_async_bulk_tensor(u32 destination, const TensorMap& map, int column, int row,
                                 u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.2d." OWN_SHARED ".global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3}], [%4];" ::"r"(destination),
      "l"(&map), "r"(column), "r"(row), "r"(barrier)
      : "memory");
}

// The other way. What lies outside the matrix is left out.
DEVICE void cp_async_bulk_tensor(const TensorMap& map, int column, int row, u32 source) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::
               "l"(&map), "r"(column), "r"(row), "r"(source)
               : "memory");
}
DEVICE void cp_async_bulk_commit_group() { asm volatile("cp.async.bulk.commit_group;"); }
// These wait until this thread's stores have read shared memory, or until they are complete.
DEVICE void cp_async_bulk_wait_group_read() {
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}
DEVICE void cp_async_bulk_wait_group() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

DEVICE void prefetch_tensormap(const TensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}
