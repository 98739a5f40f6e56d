"""Gluon kernels that need Triton 3.9, whose PTX is therefore kept in `ptx/`.

With that release on the path, `python -m tests.ptxsim.foreign.newer` writes the files again.
"""

import json
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell as bw
from triton.experimental.gluon.language.nvidia.blackwell import mbarrier, tma

from tests.ptxsim.foreign.explicit import new_barrier, row_major
from tests.ptxsim.foreign.harness import Foreign, compile_for, laid_out
from tests.ptxsim.foreign.scaled import in_blocks, scaled_matrix

_FOLDER = Path(__file__).with_name("ptx")
_METADATA = ("num_ctas", "num_warps", "shared", "tensordesc_meta")


@gluon.jit
def _fetch(source, full):
    tile = gl.allocate_shared_memory(source.dtype, source.block_shape, source.layout)
    mbarrier.expect(full, source.nbytes_per_cta)
    tma.async_load(source, [0] * len(source.block_shape), full, tile)
    mbarrier.wait(full, 0)
    return tile


@gluon.jit
def _held(source, shape: gl.constexpr, layout: gl.constexpr):
    tile = bw.allocate_tensor_memory(source.dtype.element_ty, shape, layout)
    tile.store(gl.load(source + row_major(shape[0], shape[1], tile.get_reg_layout())))
    return tile


@gluon.jit
def _finish(c, sums, done):
    mbarrier.wait(done, 0)
    gl.store(c + row_major(sums.shape[0], sums.shape[1], sums.get_reg_layout()), sums.load())


@gluon.jit
def integers(a, b, c):
    sums = bw.allocate_tensor_memory(gl.int32, (128, 16), bw.TensorMemoryLayout((128, 16), 1))
    left, done = _held(a, (128, 64), bw.TensorMemoryLayout((128, 64), 1)), new_barrier()
    right = _fetch(b, new_barrier()).permute((1, 0))
    bw.tcgen05_mma(left, right, sums, use_acc=False, mbarriers=[done])
    _finish(c, sums, done)


@gluon.jit
def fp4_in_tensor_memory(a, b, a_scales, b_scales, c):
    held: gl.constexpr = bw.TensorMemoryLayout((128, 64), 1)
    sums = bw.allocate_tensor_memory(gl.float32, (128, 32), bw.TensorMemoryLayout((128, 32), 1))
    left, done = _held(a, (128, 64), held), new_barrier()
    right = _fetch(b, new_barrier()).permute((1, 0))
    a_held = _held(a_scales, (128, 4), bw.TensorMemoryScalesLayout())
    b_held = _held(b_scales, (32, 4), bw.TensorMemoryScalesLayout())
    bw.tcgen05_mma_scaled(
        left, right, sums, a_held, b_held, "e2m1", "e2m1", use_acc=False, mbarriers=[done]
    )
    _finish(c, sums, done)


@gluon.jit
def _copied_scales(source, blocks: gl.constexpr):
    tiles: gl.constexpr = source.shape[0]
    width: gl.constexpr = source.shape[1]
    shape: gl.constexpr = (128 * tiles, 4 * width)
    scales = source.reshape((tiles, width, 32, 4, 4)).permute((0, 3, 2, 1, 4))
    held = bw.allocate_tensor_memory(source.dtype, shape, bw.TensorMemoryScalesLayout(blocks))
    bw.tcgen05_copy(scales.reshape(shape), held)
    return held


@gluon.jit
def scaled_pair(a, b, a_scales, b_scales, c, element: gl.constexpr):
    layout: gl.constexpr = bw.TensorMemoryLayout((128, 128), 1, ((1, 0),), two_ctas=True)
    sums, done = bw.allocate_tensor_memory(gl.float32, (256, 128), layout), new_barrier()
    full = new_barrier(1, True), new_barrier(1, True), new_barrier(1, True), new_barrier(1, True)
    left, right = _fetch(a, full[0]), _fetch(b, full[1]).permute((1, 0))
    a_blocks, b_blocks = _fetch(a_scales, full[2]), _fetch(b_scales, full[3])
    a_held, b_held = _copied_scales(a_blocks, ((1, 0),)), _copied_scales(b_blocks, ((0, 0),))
    bw.tcgen05_mma_scaled(
        left, right, sums, a_held, b_held, element, element, use_acc=False, mbarriers=[done]
    )
    _finish(c, sums, done)
    for index in gl.static_range(4):
        mbarrier.invalidate(full[index])


class Case(NamedTuple):
    function: Any
    arguments: tuple[object, ...]
    result: torch.Tensor
    expected: torch.Tensor
    blocks: int = 1


def _integers() -> Case:
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randint(-128, 128, (n, 64), generator=generator).char() for n in (128, 16))
    c = torch.zeros(128, 16, dtype=torch.int32)
    return Case(integers, (a, laid_out(b, swizzle=64), c), c, a.double() @ b.double().T)


def _fp4_in_tensor_memory() -> Case:
    a, b = scaled_matrix(128, 128, "e2m1", 32, 0), scaled_matrix(32, 128, "e2m1", 32, 1)
    c, right = torch.zeros(128, 32), laid_out(b.codes, swizzle=64)
    arguments = a.codes, right, a.scales, b.scales, c
    return Case(fp4_in_tensor_memory, arguments, c, a.values @ b.values.T)


def _scaled_pair(element: str, block: int) -> Case:
    k, c = 256 if element == "e2m1" else 128, torch.zeros(256, 128)
    a, b = (scaled_matrix(rows, k, element, block, seed=rows) for rows in c.shape)
    arguments = (
        *(laid_out(x.codes, blocks=[(1, 0)]) for x in (a, b)),
        laid_out(in_blocks(a.scales), blocks=[(1, 0, 0, 0)], swizzle=0),
        laid_out(in_blocks(b.scales), blocks=[(0, 0, 0, 0)], swizzle=0),
    )
    return Case(scaled_pair, (*arguments, c, element), c, a.values @ b.values.T, blocks=2)


CASES: dict[str, Callable[[], Case]] = {
    "integers": _integers,
    "fp4_in_tensor_memory": _fp4_in_tensor_memory,
    "mxfp8_pair": partial(_scaled_pair, "e4m3", 32),
    "nvfp4_pair": partial(_scaled_pair, "e2m1", 16),
}


def stored(name: str, case: Case) -> Foreign:
    ptx = (_FOLDER / f"{name}.ptx").read_text()
    metadata = json.loads(ptx.splitlines()[1].removeprefix("//"))
    return Foreign(ptx, SimpleNamespace(**metadata), case.arguments)


def _store(name: str, case: Case) -> None:
    kernel = compile_for(100, case.function, *case.arguments, num_ctas=case.blocks)
    metadata = json.dumps({key: getattr(kernel.metadata, key) for key in _METADATA})
    code = re.sub(r"//.*|\.loc\s.*|\$L__tmp\d+:", "", kernel.ptx.partition("\t.file")[0])
    lines = [" ".join(line.split()) for line in code.splitlines() if line.strip()]
    header = f"// Compiled from newer.py by Triton {triton.__version__}.", f"// {metadata}"
    (_FOLDER / f"{name}.ptx").write_text("\n".join([*header, *lines, ""]))


if __name__ == "__main__":
    for name, make in CASES.items():
        _store(name, make())
