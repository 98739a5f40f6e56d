"""Code that we did not write: matmuls as Triton compiles them, which takes no GPU."""

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from tests.ptxsim.foreign import plain
from tests.ptxsim.foreign.harness import Boxes, compile_for

pytestmark = pytest.mark.sim

DTYPES = {
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "s8": torch.int8,
    "s32": torch.int32,
}
MMA = {80: "mma.sync", 90: "wgmma.mma_async", 100: "tcgen05.mma", 120: "mma.sync"}
M, N, K = 150, 80, 208  # all ragged against the tiles


def operands(a_type, b_type, result):
    """Small integers, so that every sum is exact."""
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randint(-3, 4, (rows, K), generator=generator).double() for rows in (M, N))
    poisoned = torch.full((M, N), 12345).to(DTYPES[result])
    return a.to(DTYPES[a_type]), b.to(DTYPES[b_type]), poisoned, (a @ b.T).to(DTYPES[result])


def grid_of(tile):
    return -(-M // tile[0]), -(-N // tile[1])


@pytest.mark.parametrize(
    ("arch", "element", "result", "tile", "transposed", "warps", "stages"),
    [
        (80, "f16", "f16", (64, 64, 32), False, 4, 3),
        (80, "bf16", "f32", (128, 64, 64), True, 8, 2),
        (80, "s8", "s32", (64, 32, 64), True, 4, 3),
        (80, "f16", "f32", (32, 32, 32), True, 2, 1),
        (90, "f16", "f16", (64, 64, 32), False, 4, 3),
        (90, "bf16", "bf16", (128, 64, 64), True, 8, 4),
        (90, "s8", "s32", (64, 32, 64), True, 4, 3),
        (90, "e4m3", "f32", (64, 64, 128), True, 4, 2),
        (90, "f16", "f32", (64, 16, 16), True, 4, 1),
        (100, "f16", "f16", (128, 128, 32), False, 8, 3),
        (100, "bf16", "f32", (64, 32, 64), True, 4, 2),
        (100, "e4m3", "f32", (128, 64, 64), False, 4, 2),
        (100, "e5m2", "f32", (128, 16, 32), True, 4, 1),
        (120, "e4m3", "f32", (64, 64, 64), True, 4, 2),
    ],
)
def test_a_matmul_on_pointers(arch, element, result, tile, transposed, warps, stages, sim_seed):
    a, b, c, expected = operands(element, element, result)
    arguments = a, b if transposed else b.T.contiguous(), c, *np.int32([M, N, K]), *tile, transposed
    kernel = compile_for(arch, plain.with_pointers, *arguments, num_warps=warps, num_stages=stages)
    assert MMA[arch] in kernel.ptx
    assert ("cp.async" in kernel.ptx) == (stages > 1)
    kernel.launch(sim_seed, grid_of(tile))
    assert torch.equal(c, expected)


@pytest.mark.parametrize("tile", [(128, 32, 32), (64, 32, 64)])
def test_a_widened_operand_goes_through_tensor_memory(tile, sim_seed):
    a, b, c, expected = operands("s8", "f16", "f32")
    arguments = a, b, c, *np.int32([M, N, K]), *tile, True
    kernel = compile_for(100, plain.with_pointers, *arguments, num_stages=2)
    assert kernel.has_a_in_tensor_memory
    kernel.launch(sim_seed, grid_of(tile))
    assert torch.equal(c, expected)


@pytest.mark.parametrize(
    ("arch", "element", "tile", "warps", "specialised"),
    [
        (90, "f16", (64, 64, 64), 4, False),
        (90, "bf16", (128, 32, 32), 8, False),
        (90, "e4m3", (64, 64, 32), 4, False),
        (100, "f16", (128, 64, 64), 4, True),
        (120, "bf16", (64, 64, 64), 4, False),
    ],
)
def test_a_matmul_on_tensor_maps(arch, element, tile, warps, specialised, sim_seed):
    m, n, k = tile
    a, b, c, expected = operands(element, element, "f16")
    arguments = Boxes(a, (m, k)), Boxes(b, (n, k)), Boxes(c, (m, n)), np.int32(K), specialised
    kernel = compile_for(arch, plain.with_descriptors, *arguments, num_warps=warps, num_stages=3)
    assert MMA[arch] in kernel.ptx
    assert "cp.async.bulk.tensor" in kernel.ptx
    assert ("setmaxnreg" in kernel.ptx) == specialised
    kernel.launch(sim_seed, grid_of(tile))
    assert torch.equal(c, expected)
