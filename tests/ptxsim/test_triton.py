"""Code that we did not write: matmuls as Triton compiles them, which takes no GPU."""

import numpy as np
import pytest
import torch

import ptxsim
from tests.ptxsim.running import run

triton = pytest.importorskip("triton")
tl = triton.language

pytestmark = pytest.mark.sim


@triton.jit
def with_pointers(
    a, b, c, m, n, k,
    tile_m: tl.constexpr, tile_n: tl.constexpr, tile_k: tl.constexpr, transposed: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * tile_m + tl.arange(0, tile_m)[:, None]
    columns = tl.program_id(1) * tile_n + tl.arange(0, tile_n)[None, :]
    sums = tl.zeros((tile_m, tile_n), tl.int32 if a.dtype.element_ty.is_int() else tl.float32)
    for start in range(0, k, tile_k):
        depth = start + tl.arange(0, tile_k)
        across, down = depth[None, :], depth[:, None]
        left = tl.load(a + rows * k + across, (rows < m) & (across < k), 0.0)
        at = columns * k + down if transposed else down * n + columns
        right = tl.load(b + at, (down < k) & (columns < n), 0.0)
        sums = tl.dot(left, right, sums, out_dtype=sums.dtype)
    tl.store(c + rows * n + columns, sums, (rows < m) & (columns < n))


@triton.jit
def with_descriptors(a, b, c, k, tile_m: tl.constexpr, tile_n: tl.constexpr, tile_k: tl.constexpr):
    row, column = tl.program_id(0) * tile_m, tl.program_id(1) * tile_n
    sums = tl.zeros((tile_m, tile_n), tl.float32)
    for start in range(0, k, tile_k):
        sums = tl.dot(a.load([row, start]), b.load([column, start]).T, sums)
    c.store([row, column], sums.to(c.dtype))


DTYPES = {
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "fp32": torch.float32,
    "fp8e4nv": torch.float8_e4m3fn,
    "i8": torch.int8,
    "i32": torch.int32,
}
M, N, K = 150, 80, 208  # all ragged against the tiles


@pytest.fixture(autouse=True)
def _keep_tritons_cache_with_ours(pytestconfig, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(pytestconfig.rootpath / ".pytest_cache" / "triton"))


def compile_for(arch, function, types, constants, **options):
    signature = dict(
        zip(function.arg_names, [*types, *["constexpr"] * len(constants)], strict=True)
    )
    # As Triton's launcher would find, all but M are multiples of 16. That allows wide copies.
    hints = {
        (index,): [["tt.divisibility", 16]]
        for index, (name, kind) in enumerate(signature.items())
        if name != "m" and kind.startswith(("*", "i32"))
    }
    values = dict(zip(function.arg_names[len(types) :], constants, strict=True))
    source = triton.compiler.ASTSource(function, signature, values, hints)
    return triton.compile(source, triton.backends.compiler.GPUTarget("cuda", arch, 32), options)


def launch(compiled, arguments, tile, seed, unseen=()):
    scratch = [np.uint64(0)] * 2  # Triton appends two pointers that these kernels do not use
    run(
        ptxsim.parse(compiled.asm["ptx"]),
        *arguments,
        *scratch,
        grid=(-(-M // tile[0]), -(-N // tile[1])),
        block=32 * compiled.metadata.num_warps,
        shared_bytes=compiled.metadata.shared,
        seed=seed,
        unseen=unseen,
    )


def operands(element, result):
    """Small integers, so that every sum is exact."""
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randint(-3, 4, (rows, K), generator=generator) for rows in (M, N))
    poisoned = torch.full((M, N), 12345).to(DTYPES[result])
    return a.to(DTYPES[element]), b.to(DTYPES[element]), poisoned, (a @ b.T).to(DTYPES[result])


def as_bytes(tensor):
    return tensor.view(torch.uint8).numpy()


@pytest.mark.parametrize(
    ("arch", "element", "result", "tile", "transposed", "warps", "stages"),
    [
        (80, "fp16", "fp16", (64, 64, 32), False, 4, 3),
        (80, "bf16", "fp32", (128, 64, 64), True, 8, 2),
        (80, "i8", "i32", (64, 32, 64), True, 4, 3),
        (80, "fp16", "fp32", (32, 32, 32), True, 2, 1),
        (90, "fp16", "fp16", (64, 64, 32), False, 4, 3),
        (90, "bf16", "bf16", (128, 64, 64), True, 8, 4),
        (90, "i8", "i32", (64, 32, 64), True, 4, 3),
        (90, "fp8e4nv", "fp32", (64, 64, 128), True, 4, 2),
        (90, "fp16", "fp32", (64, 16, 16), True, 4, 1),
    ],
)
def test_a_matmul_on_pointers(arch, element, result, tile, transposed, warps, stages, sim_seed):
    types = [f"*{element}", f"*{element}", f"*{result}", "i32", "i32", "i32"]
    constants = *tile, transposed
    compiled = compile_for(
        arch, with_pointers, types, constants, num_warps=warps, num_stages=stages
    )
    assert ("wgmma.mma_async" if arch == 90 else "mma.sync") in compiled.asm["ptx"]
    assert ("cp.async" in compiled.asm["ptx"]) == (stages > 1)

    a, b, c, expected = operands(element, result)
    arrays = map(as_bytes, (a, b if transposed else b.T.contiguous(), c))
    launch(compiled, [*arrays, *np.int32([M, N, K])], tile, sim_seed)
    assert torch.equal(c, expected)


@pytest.mark.parametrize(
    ("element", "tile", "warps"),
    [("fp16", (64, 64, 64), 4), ("bf16", (128, 32, 32), 8), ("fp8e4nv", (64, 64, 32), 4)],
)
def test_a_matmul_on_tensor_maps(element, tile, warps, sim_seed):
    m, n, k = tile
    boxes = [(element, m, k), (element, n, k), ("fp16", m, n)]
    types = [*("tensordesc<{}[{}, {}]>".format(*box) for box in boxes), "i32"]
    compiled = compile_for(90, with_descriptors, types, tile, num_warps=warps, num_stages=3)
    assert "cp.async.bulk.tensor" in compiled.asm["ptx"]

    *tensors, expected = operands(element, "fp16")
    arguments = []
    for tensor, layout in zip(tensors, compiled.metadata.tensordesc_meta, strict=True):
        tensor_map = ptxsim.encode_tensor_map(
            address=tensor.data_ptr(),
            element_bytes=tensor.itemsize,
            shape=tensor.shape[::-1],
            strides=[tensor.stride(0) * tensor.itemsize],
            box=layout["block_size"][::-1],
            swizzle=(0, 32, 64, 128)[layout["swizzle"]],
        )
        arguments += [tensor_map, *np.int32(tensor.shape), *np.int64(tensor.stride())]
    launch(compiled, [*arguments, np.int32(K)], tile, sim_seed, unseen=map(as_bytes, tensors))
    assert torch.equal(tensors[2], expected)
