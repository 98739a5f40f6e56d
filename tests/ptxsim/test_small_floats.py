"""Blackwell's 4-bit and 6-bit floats and its scales: conversions, and the forms of MMA that no
foreign kernel exercises, which are held only to a second reading of the manual."""

from pathlib import Path

import numpy as np
import pytest

import ptxsim
from ptxsim.floats import VALUES
from tests.ptxsim.probes.probe import fill_tile, kernel_around, load_words, store_words, vector
from tests.ptxsim.running import ptx_for, run, run_body

pytestmark = pytest.mark.sim

CONVERSIONS = """
#include <cuda_fp4.h>
template <class Pair> __device__ unsigned bits(Pair pair) { return pair.x | pair.y << 16; }
extern "C" __global__ void kernel(const float2* x, unsigned* y) {
  const unsigned t = blockIdx.x * blockDim.x + threadIdx.x, codes = (t * 0x0101 ^ 0x5500) & 0xFFFF;
  y += 11 * t;
  y[0] = __nv_cvt_float2_to_fp4x2(x[t], __NV_E2M1, cudaRoundNearest);
  y[1] = __nv_cvt_float2_to_fp6x2(x[t], __NV_E2M3, cudaRoundNearest);
  y[2] = __nv_cvt_float2_to_fp6x2(x[t], __NV_E3M2, cudaRoundNearest);
  y[3] = __nv_cvt_float2_to_e8m0x2(x[t], __NV_SATFINITE, cudaRoundZero);
  y[4] = __nv_cvt_float2_to_e8m0x2(x[t], __NV_SATFINITE, cudaRoundPosInf);
  y[5] = __nv_cvt_float2_to_e8m0x2(x[t], __NV_NOSAT, cudaRoundZero);
  y[6] = __nv_cvt_float2_to_e8m0x2(x[t], __NV_NOSAT, cudaRoundPosInf);
  y[7] = bits(__nv_cvt_fp4x2_to_halfraw2(t, __NV_E2M1));
  y[8] = bits(__nv_cvt_fp6x2_to_halfraw2(codes & 0x3F3F, __NV_E2M3));
  y[9] = bits(__nv_cvt_fp6x2_to_halfraw2(codes & 0x3F3F, __NV_E3M2));
  y[10] = bits(__nv_cvt_e8m0x2_to_bf162raw(codes));
}"""


def test_conversions_agree_with_nvidias_software():
    """CUDA's headers use the instructions on sm_100a, and integer arithmetic on sm_90."""
    headers = Path(pytest.importorskip("triton").__file__).parent / "backends/nvidia/include"
    exact = np.concatenate(
        [np.arange(0, 8, 1 / 16), np.arange(8, 33), 2.0 ** np.r_[-128:-124, 127]]
    )
    exact = np.concatenate([exact, [1 / 32, 3 / 32, 1.5 * 2.0**127, np.inf, np.nan]]).astype("f4")
    near = np.concatenate([exact, np.nextafter(exact, 0), np.nextafter(exact, np.inf)])
    x = np.resize(np.concatenate([near, -near]), 1024)
    results = []
    for target in ("sm_90", "sm_100a"):
        ptx, y = ptx_for(CONVERSIONS, target, f"-I{headers}"), np.zeros((512, 11), np.uint32)
        for name in ("e2m1x2", "e2m3x2", "e3m2x2", "ue8m0x2"):
            assert (f"{name}.f32" in ptx) == (f"16x2.{name}" in ptx) == (target == "sm_100a")
        run(ptxsim.parse(ptx), x, y, grid=2, block=256)
        results.append(y)
    np.testing.assert_array_equal(*results)


def test_pairs_of_floats_and_a_maximum_of_three():
    body = """
        mov.b64 %d0, {0f40000000, 0f40400000}; fma.rn.f32x2 %d1, %d0, %d0, %d0;
        mov.b64 {%r0, %r1}, %d1; max.f32 %r2, %r0, 0f7FC00000, %r1;
        st.global.b64 [%out], %d1; st.global.b32 [%out+8], %r2;"""
    assert run_body(body, target="sm_100")[:3].view(np.float32).tolist() == [6, 12, 12]


def padded(codes, bits):
    """Each 16 codes start a chunk of 16 bytes, the first in the lowest bits."""
    groups = [sum(c << bits * i for i, c in enumerate(g)) for g in codes.reshape(-1, 16).tolist()]
    return np.array([list(group.to_bytes(16, "little")) for group in groups], np.uint8)


def test_mma_on_padded_operands_with_chosen_scales():
    """A is e2m1, which must be moved to bits 5..2. Scales are taken from the last threads."""
    random = np.random.default_rng(0)
    a, b = random.integers(16, size=(16, 32)), random.integers(64, size=(8, 32))
    scales = random.integers(126, 129, (8, 4, 4), np.uint8)  # quad, thread, byte
    tiles = (
        padded(a.reshape(16, 2, 16).swapaxes(0, 1), 4),
        padded(b.reshape(8, 2, 16).swapaxes(0, 1), 6),
    )
    data = np.concatenate([*tiles, np.zeros((16, 16), np.uint8), scales.reshape(-1, 16)])
    operands = f"{vector(0, 4)}, {vector(4, 2)}, {{0, 0, 0, 0}}"
    body = f"""
        {fill_tile(1024)} {load_words(6, 1, 1024)} mad.lo.u32 %r7, %t, 16, %tile;
        ldmatrix.sync.aligned.m8n16.x4.shared.b8x16.b4x16_p64 {vector(0, 4)}, [%r7];
        ldmatrix.sync.aligned.m8n16.x2.shared.b8x16.b6x16_p32 {vector(4, 2)}, [%r7+512];
        {"".join(f"shl.b32 %r{i}, %r{i}, 2;" for i in range(4))}
        mma.sync.aligned.m16n8k32.row.col.kind::f8f6f4.f32.e2m1.e3m2.f32 {vector(8, 4)}, {operands};
        mma.sync.aligned.m16n8k32.row.col.kind::mxf8f6f4.block_scale.f32.e2m1.e3m2.f32.ue8m0
            {vector(12, 4)}, {operands}, %r6, {{1, 1}}, %r6, {{2, 3}};
        {store_words(8, 8)}"""
    y = np.zeros((8, 4, 2, 2, 2), np.float32)
    run(ptxsim.parse(kernel_around(body, target="sm_120a")), data, y, bytes(128))
    plain, scaled = y.transpose(2, 3, 0, 1, 4).reshape(2, 16, 8)
    np.testing.assert_array_equal(plain, VALUES["e2m1"][a] @ VALUES["e3m2"][b].T)
    factors = 2.0 ** (scales - 127.0)
    np.testing.assert_array_equal(scaled, plain * np.outer(factors[:, 2:, 1].T, factors[:, 3, 2]))


def test_tcgen05_on_six_bits_from_a_padded_tensor_map():
    """Rows 0 to 63 are A, negated, and the first 8 are B. D lies in the upper 16 of 32 lanes."""
    codes = np.random.default_rng(0).integers(64, size=(64, 128))
    room = np.zeros(64 * 96 + 32, np.uint8)
    data = room[-room.ctypes.data % 32 :][: 64 * 96]
    data[:] = padded(codes, 6)[:, :12].ravel()
    tensor_map = ptxsim.encode_tensor_map(
        address=data.ctypes.data,
        element_bytes=1,
        shape=(128, 64),
        strides=[96],
        box=(128, 64),
        swizzle=128,
        padded_bits=6,
    )
    form = 1 << 4 | 3 << 7 | 4 << 10 | 1 << 13 | 1 << 17 | 4 << 24
    wait = "{{ again: mbarrier.try_wait.parity.shared.b64 %p0, [%barrier], {}; @!%p0 bra again; }}"
    body = f"""
        setp.lt.u32 %p1, %t, 32; @%first mbarrier.init.shared.b64 [%barrier], 1;
        @%p1 tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%tile+8192], 32;
        bar.sync 0; ld.shared.b32 %r8, [%tile+8192]; add.u32 %r9, %r8, 0x100000;
        @%first mbarrier.arrive.expect_tx.shared.b64 _, [%barrier], {data.size};
        @%first cp.async.bulk.tensor.2d.shared::cta.global.mbarrier::complete_tx::bytes
            [%tile], [%map, {{0, 0}}], [%barrier];
        {wait.format(0)} bar.sync 0; mov.b64 %d0, 0x4000404000010042;
        @%first tcgen05.mma.cta_group::1.kind::f8f6f4 [%r9], %d0, %d0, {form}, 0;
        @%first tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%barrier];
        {wait.format(1)} shr.u32 %r10, %t, 5; mad.lo.u32 %r9, %r10, 0x200000, %r9;
        tcgen05.ld.sync.aligned.16x32bx2.x4.b32 {vector(0, 4)}, [%r9], 4;
        tcgen05.wait::ld.sync.aligned; {store_words(0, 4)} bar.sync 0;
        @%p1 tcgen05.dealloc.cta_group::1.sync.aligned.b32 %r8, 32;"""
    y, kernel = np.zeros((4, 2, 16, 4), np.float32), kernel_around(body, target="sm_100a")
    run(ptxsim.parse(kernel), data, y, tensor_map, block=128, tcgen05_fences=False)
    expected = -VALUES["e2m3"][codes[:, 32:64]] @ VALUES["e3m2"][codes[:8, 32:64]].T
    np.testing.assert_array_equal(y.swapaxes(1, 2).reshape(64, 8), expected)
