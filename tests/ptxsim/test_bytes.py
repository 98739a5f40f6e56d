"""What kernels with 8-bit operands need: byte arithmetic, counting, and a ring of mixed copies."""

import numpy as np
import pytest
import torch

import ptxsim
from tests.ptxsim.probes.probe import kernel_around, load_words, store_words, vector
from tests.ptxsim.running import from_cuda, run

pytestmark = pytest.mark.sim

DTYPES = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2, "s8": torch.int8}


def encode(values, element):
    return torch.from_numpy(values).to(DTYPES[element]).view(torch.uint8).numpy()


def test_distances_between_bytes():
    words = np.random.default_rng(0).integers(0, 256, (32, 2, 4), np.uint8)
    body = "vabsdiff4.u32.u32.u32 %r2, %r0, %r1, 7; vabsdiff4.u32.u32.u32.add %r3, %r0, %r1, 7;"
    kernel = ptxsim.parse(kernel_around(load_words(0, 2) + body + store_words(2, 2)))
    y = np.zeros((32, 2), np.uint32)
    run(kernel, words, y, bytes(128))
    distances = np.abs(words[:, 0].astype(int) - words[:, 1])
    np.testing.assert_array_equal(y.view(np.uint8)[:, :4], distances)
    np.testing.assert_array_equal(y[:, 1], distances.sum(axis=1) + 7)


def test_a_counting_sort(sim_seed):
    kernel = from_cuda(
        """extern "C" __global__ void kernel(const int* keys, int* sorted, int* summary) {
          __shared__ unsigned counts[32], starts[32];
          const int t = threadIdx.x, key = keys[t];
          if (t < 32) counts[t] = 0;
          __syncthreads();
          asm volatile("red.shared.add.u32 [%0], 1;"
                       :: "r"(unsigned(__cvta_generic_to_shared(counts + key))) : "memory");
          __syncthreads();
          if (t < 32) {
            unsigned end = counts[t];
            for (int step = 1; step < 32; step *= 2) {
              const unsigned before = __shfl_up_sync(~0u, end, step);
              if (t >= step) end += before;
            }
            starts[t] = end - counts[t];
            summary[0] = __reduce_add_sync(~0u, counts[t]);
            summary[1] = __reduce_max_sync(~0u, counts[t]);
            summary[2] = __reduce_add_sync(~0u, -int(counts[t]));
            summary[3] = __reduce_max_sync(~0u, 2 - int(counts[t]));
          }
          __syncthreads();
          sorted[atomicAdd(starts + key, 1)] = key;
        }""",
        (8, 0),
    )
    keys = np.random.default_rng(0).integers(0, 32, 128, np.int32)
    result, summary, counts = np.zeros_like(keys), np.zeros(4, np.int32), np.bincount(keys)
    run(kernel, keys, result, summary, block=128, seed=sim_seed)
    np.testing.assert_array_equal(result, np.sort(keys))
    assert summary.tolist() == [128, counts.max(), -128, 2 - counts.min()]


def test_fp8_needs_sm89():
    operands = vector(0, 4), vector(4, 4), vector(8, 2), vector(0, 4)
    mma = f"mma.sync.aligned.m16n8k32.row.col.f32.e5m2.e4m3.f32 {', '.join(operands)};"
    for body in (mma, "cvt.rn.satfinite.e4m3x2.f32 %h0, %r0, %r1;"):
        ptxsim.parse(kernel_around(body, target="sm_89"))
        with pytest.raises(ptxsim.Unsupported, match="needs sm_89"):
            ptxsim.parse(kernel_around(body, target="sm_86"))


def wait(barrier, parity):
    test = f"mbarrier.try_wait.parity.shared.b64 %p0, {barrier}, {parity};"
    return f"{{ again: {test} @!%p0 bra again; }}"


def ring(a, b, fence):
    """Two laps of one slot, which holds 16 rows of B under the 128-byte swizzle. A tensor copy
    brings the first 8. Warp 4 copies the others, 4 bytes a lane, of which it reads 3."""
    full, empty, kind = "[%barrier]", "[%tile+4096]", "s32" if a == "s8" else "f32"
    loader = consumer = ""
    for lap in range(2):
        loader += f"""{wait(empty, lap ^ 1)}
            @%p2 mbarrier.arrive.expect_tx.shared.b64 _, {full}, 1024;
            @%p2 cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes
                [%tile], [%map, {{{128 * lap}, 0}}], {full};"""
        for row in range(8):
            loader += f"""xor.b32 %r1, %r0, {16 * row}; add.u32 %r1, %r1, %tile;
                cp.async.ca.shared.global
                    [%r1+{128 * (8 + row)}], [%d0+{256 * (8 + row) + 128 * lap}], 4, 3;"""
        loader += f"cp.async.mbarrier.arrive.noinc.shared.b64 {full};"
        consumer += f"{wait(full, lap)} {fence} wgmma.fence.sync.aligned;"
        for step in range(4):
            consumer += f"""mov.b64 %d0, {0x4000_0040_0001_0040 + 2 * step:#x};
                wgmma.mma_async.sync.aligned.m64n16k32.{kind}.{a}.{b} {vector(40, 8)},
                {vector(16 * lap + 4 * step, 4)}, %d0, {"%p1" if lap or step else 0}
                {", 1, 1" if kind == "f32" else ""};"""
        consumer += f"""wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;
            mbarrier.arrive.shared.b64 _, {empty};"""
    body = f"""
        @%first mbarrier.init.shared.b64 {full}, 33; @%first mbarrier.init.shared.b64 {empty}, 128;
        bar.sync 0; setp.lt.u32 %p1, %t, 128; setp.eq.u32 %p2, %t, 128; @%p1 bra consumer;
        mad.lo.u32 %r0, %t, 4, -512; mad.wide.u32 %d0, %r0, 1, %in; {loader} ret;
    consumer:
        {load_words(0, 32, 4096)} {consumer} {store_words(40, 8)}"""
    return ptxsim.parse(kernel_around(body))


@pytest.mark.parametrize(("a_type", "b_type"), [("e4m3", "e4m3"), ("e5m2", "e4m3"), ("s8", "s8")])
def test_a_ring_that_both_kinds_of_copy_fill(a_type, b_type, sim_seed):
    a, b = (np.random.default_rng(rows).integers(-3, 4, (rows, 256)) for rows in (64, 16))
    # warp, row tile, row, K tile, word, byte -> thread, register, byte
    fragments = encode(a, a_type).reshape(4, 2, 8, 16, 4, 4).transpose(0, 2, 4, 3, 1, 5)
    data = np.concatenate([encode(b, b_type).ravel(), fragments.ravel()])
    tensor_map = ptxsim.encode_tensor_map(
        address=data.ctypes.data,
        element_bytes=1,
        shape=(256, 8),
        strides=[256],
        box=(128, 8),
        swizzle=128,
    )
    y = np.zeros((4, 8, 4, 2, 2, 2), np.int32 if a_type == "s8" else np.float32)
    kernel = ring(a_type, b_type, "fence.proxy.async.shared::cta;")
    run(kernel, data, y, tensor_map, block=160, seed=sim_seed)
    b[8:, 3::4] = 0
    np.testing.assert_array_equal(y.transpose(0, 4, 1, 3, 2, 5).reshape(64, 16), a @ b.T)

    with pytest.raises(ptxsim.Race, match=r"no fence\.proxy\.async since the write by a cp\.async"):
        run(ring(a_type, b_type, ""), data, y, tensor_map, block=160, seed=sim_seed)
