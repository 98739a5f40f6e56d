"""What Gluon compiles for sm100: every shape of load and store, copies, pairs and multicast."""

import numpy as np
import pytest
import torch

if not pytest.importorskip("triton").__version__.startswith("3.7."):
    pytest.skip("Gluon's interface is that of triton 3.7", allow_module_level=True)

from tests.ptxsim.foreign import explicit, newer
from tests.ptxsim.foreign.harness import compile_for, laid_out
from tests.ptxsim.foreign.scaled import scaled_matrix

pytestmark = pytest.mark.sim


def numbered(columns, dtype):
    integers = torch.int32 if dtype == torch.float32 else torch.int16
    return torch.arange(128 * columns, dtype=integers).reshape(128, -1).view(dtype)


@pytest.mark.parametrize(
    ("put", "get", "dtype", "stride", "form"),
    [
        ("16x64b", "32x32b", torch.float32, 1, "st.sync.aligned.16x64b"),
        ("16x128b", "32x32b", torch.float32, 1, "st.sync.aligned.16x128b"),
        ("32x32b", "16x256b", torch.float32, 1, "ld.sync.aligned.16x256b"),
        ("16x256b", "16x128b", torch.float16, 2, "unpack::16b"),
    ],
)
def test_one_shape_stores_and_another_loads(put, get, dtype, stride, form, sim_seed):
    x, y = numbered(32, dtype), torch.zeros(128, 32, dtype=dtype)
    kernel = compile_for(100, explicit.round_trip, x, y, 32, stride, put, get)
    assert form in kernel.ptx
    kernel.launch(sim_seed)
    assert torch.equal(x, y)


@pytest.mark.parametrize(("columns", "swizzle"), [(32, 128), (16, 32)])
def test_a_copy_from_shared_memory(columns, swizzle, sim_seed):
    x, y = numbered(columns, torch.float32), torch.zeros(128, columns)
    kernel = compile_for(100, explicit.copy_in, laid_out(x, swizzle=swizzle), y)
    assert "tcgen05.cp.cta_group::1.128x256b" in kernel.ptx
    kernel.launch(sim_seed)
    assert torch.equal(x, y)


ALONG_M, SHARED = (1, 0), (0, 0)  # what one bit of the block's rank does to a tile


@pytest.mark.parametrize(
    ("m", "pair", "b_blocks", "dtype", "held"),
    [
        pytest.param(256, False, [SHARED], torch.float16, False, id="multicast"),
        pytest.param(256, True, [ALONG_M], torch.float16, False, id="pair"),
        pytest.param(256, True, [ALONG_M], torch.bfloat16, True, id="pair, A in tensor memory"),
        pytest.param(256, True, [ALONG_M], torch.float8_e4m3fn, True, id="pair, FP8 likewise"),
        pytest.param(128, True, [ALONG_M], torch.float16, False, id="pair, 64 rows each"),
        pytest.param(512, True, [ALONG_M, SHARED], torch.float16, False, id="multicast to pairs"),
    ],
)
def test_a_matmul_in_a_cluster(m, pair, b_blocks, dtype, held, sim_seed):
    n, k, steps = 32, 128 // dtype.itemsize, 1 if held else 3
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randint(-3, 4, (rows, steps * k), generator=generator) for rows in (m, n))
    c = torch.full((m, n), torch.nan)
    a_blocks = tuple((1 << bit, 0) for bit in range(len(b_blocks)))
    tiles = laid_out(a.to(dtype), (m, k), a_blocks), laid_out(b.to(dtype), (n, k), b_blocks)
    size = 1 << len(b_blocks)
    arguments = *tiles, c, np.int32(steps), a.to(dtype) if held else None, (size, 1), a_blocks, pair
    kernel = compile_for(100, explicit.in_a_cluster, *arguments, num_ctas=size)
    assert f"tcgen05.mma.cta_group::{1 + pair}" in kernel.ptx
    assert ("bytes.multicast::cluster" in kernel.ptx) == (SHARED in b_blocks)
    assert kernel.has_a_in_tensor_memory == held
    kernel.launch(sim_seed)
    assert torch.equal(c.double(), a.double() @ b.double().T)


@pytest.mark.parametrize(("element", "block"), [("e4m3", 32), ("e2m1", 32), ("e2m1", 16)])
def test_a_scaled_operand_in_tensor_memory(element, block, sim_seed):
    k = 64 if element == "e2m1" else 128  # over several MMAs of FP4, Triton 3.7 misplaces A
    a, b = (scaled_matrix(rows, k, element, block, seed=rows) for rows in (128, 64))
    c = torch.full((128, 64), torch.nan)
    row_bytes = a.codes.shape[1]
    tensors = a.codes, laid_out(b.codes, swizzle=row_bytes), a.scales, b.scales, c
    arguments = *tensors, element, element, row_bytes, k // block
    kernel = compile_for(100, explicit.scaled_from_tensor_memory, *arguments)
    assert kernel.has_a_in_tensor_memory
    kernel.launch(sim_seed)
    assert torch.equal(c.double(), a.values @ b.values.T)


@pytest.mark.parametrize("name", newer.CASES)
def test_what_a_later_triton_compiled(name, sim_seed):
    case = newer.CASES[name]()
    newer.stored(name, case).launch(sim_seed)
    assert torch.equal(case.result.double(), case.expected)
