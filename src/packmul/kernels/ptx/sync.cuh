// Barriers, fences, PDL (programmatic dependent launch) and register reallocation.
#pragma once
#include "ptx/types.cuh"

DEVICE void mbarrier_init(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}
DEVICE void mbarrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(barrier) : "memory");
}
DEVICE void mbarrier_arrive_cluster(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}
DEVICE void mbarrier_arrive_expect_tx(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

#if BOUNDED_WAITS
// For the self-check. A poll sleeps for up to a microsecond, so it traps within a few seconds.
DEVICE void mbarrier_wait(u32 barrier, u32 parity) {
  for (u32 polls = 0, done = false; !done; ++polls) {
    if (polls == 1 << 22) __trap();
    asm volatile(
        "{\n.reg .pred p;\nmbarrier.try_wait.parity.shared.b64 p, [%1], %2, 1000;\n"
        "selp.u32 %0, 1, 0, p;\n}"
        : "=r"(done)
        : "r"(barrier), "r"(parity)
        : "memory");
  }
}
#else
// Returns once the phase of this parity has completed. Only sm90 can sleep on a barrier; before
// it, a short nap keeps a waiting warp from taking issue slots from working ones.
DEVICE void mbarrier_wait(u32 barrier, u32 parity) {
  asm volatile(
      "{\n.reg .pred done;\n"
      "again:\n"
#if __CUDA_ARCH__ >= 900
      "mbarrier.try_wait.parity.shared.b64 done, [%0], %1;\n"
#else
      "mbarrier.test_wait.parity.shared.b64 done, [%0], %1;\n"
      "@!done nanosleep.u32 20;\n"
#endif
      "@!done bra again;\n}" ::"r"(barrier),
      "r"(parity)
      : "memory");
}
#endif

// Makes this thread's writes to shared memory, barriers included, visible to TMA and the MMAs.
DEVICE void fence_proxy_async() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

template <int kThreads>
DEVICE void bar_sync(int id) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(kThreads) : "memory");
}
// Like `bar_sync`, and tells every thread whether any of them voted yes.
template <int kThreads>
DEVICE bool bar_red_or(int id, bool vote) {
  u32 any;
  asm volatile(
      "{\n.reg .pred p;\nsetp.ne.u32 p, %3, 0;\nbar.red.or.pred p, %1, %2, p;\n"
      "selp.u32 %0, 1, 0, p;\n}"
      : "=r"(any)
      : "r"(id), "n"(kThreads), "r"(u32(vote))
      : "memory");
  return any;
}
template <int kThreads>
DEVICE void bar_arrive(int id) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "n"(kThreads) : "memory");
}

// The cluster barrier orders nothing by itself. Its own release form would wait for global memory
// too, so shared memory is ordered by the two narrow fences below.
DEVICE void barrier_cluster_arrive() {
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
}
DEVICE void barrier_cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }
DEVICE void fence_release_shared_to_cluster() {
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
}

// The full form, which orders everything.
DEVICE void barrier_cluster_sync() {
  asm volatile("barrier.cluster.arrive.aligned;" ::: "memory");
  barrier_cluster_wait();
}
DEVICE void fence_mbarrier_init() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// True in one lane. Unlike `lane == 0` it tells ptxas so, which then issues TMA directly.
DEVICE bool elect_sync() {
#if __CUDA_ARCH__ >= 900
  u32 elected;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.u32 %0, 1, 0, p;\n}"
               : "=r"(elected));
  return elected;
#else
  return threadIdx.x % 32 == 0;
#endif
}

// PDL. Before sm90 a kernel starts only after the previous one has ended, so these two are empty.
DEVICE void griddepcontrol_wait() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}
DEVICE void griddepcontrol_launch_dependents() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Register reallocation. All warps of a warpgroup must ask for the same number.
template <int kRegisters>
DEVICE void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
template <int kRegisters>
DEVICE void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}
