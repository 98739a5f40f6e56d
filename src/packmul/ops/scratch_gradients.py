"""Computes `dy @ W` with cuBLAS, from weights that a kernel decodes into scratch memory.

cuBLAS multiplies into float32, for the reason that matmul.py gives. Each range of W's columns makes
its own columns of the result, so nothing is added up between them.

cuBLAS must be told its shapes, and only the device knows how many rows an expert has. So each
expert's rows are cut into M-tiles of one length. Their number has a bound that the host knows, and
a batched matmul multiplies each by its own decoded matrix.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from packmul import runtime
from packmul.kernels import Config
from packmul.kernels.gemm.cublas import SCRATCH_BYTES
from packmul.kernels.launch import Buffer, Recipe
from packmul.kernels.moe.routing import Grouping, max_m_tiles
from packmul.kernels.quantize.dequantize import Dequantizer
from packmul.layouts.tiles import MMA_CHANNELS, TILE_K, TiledLayout
from packmul.ops.offsets import experts_of_rows, row_ends
from packmul.ops.prepared import Choose, run


def of_matrix(
    layout: TiledLayout,
    config: Config,
    dy: Tensor,
    data: Tensor,
    dx: Tensor,
    units: Tensor | None = None,
) -> None:
    """Writes `dy @ W * units` into `dx`."""
    dy, dx = dy.reshape(1, -1, layout.n), dx.view(1, -1, layout.k)
    _multiply(layout, config, dy, data[None], dx, None if units is None else units[None])


def of_experts(
    layout: TiledLayout,
    config: Config,
    offsets: Tensor,
    dy: Tensor,
    data: Tensor,
    dx: Tensor,
    units: Tensor | None = None,
) -> None:
    """Does the same with each row's own expert."""
    m, count, length = len(dy), len(offsets), min(len(dy), config.tokens)
    m_tiles = max_m_tiles(m, length, Grouping(count))
    padded = torch.arange(m_tiles * length, device=dy.device)

    ends = row_ends(offsets, m)
    padding = -pad(ends, (1, 0)).diff() % length
    shifts = pad(padding.cumsum(0), (1, 0))  # from an expert's rows to those of its M-tiles
    experts = torch.searchsorted(ends + shifts[1:], padded[::length].contiguous(), right=True)
    # What fills an M-tile up may be any row, as its result is dropped.
    sources = (padded.view(m_tiles, length) - shifts[experts, None]).clamp_(max=m - 1)
    experts = experts.masked_fill_(experts == count, -1).int()

    results = dx.new_empty(len(padded) + 1, layout.k)
    results[-1].zero_()  # for the rows after the last expert's
    tiles = results[:-1].view(m_tiles, length, -1)
    matrix_bytes = max(2 * layout.n, 4 * length) * min(config.channels, layout.k)
    for some in _ranges(m_tiles, max(1, SCRATCH_BYTES // matrix_bytes)):
        rows = sources[some]
        scales = None if units is None else units[rows]
        _multiply(layout, config, dy[rows], data, tiles[some], scales, experts[some])
    owners = experts_of_rows(offsets, m)
    places = (padded[:m] + shifts[owners]).masked_fill_(owners == count, len(padded))
    torch.index_select(results, 0, places, out=dx)


def _multiply(
    layout: TiledLayout,
    config: Config,
    dy: Tensor,
    data: Tensor,
    dx: Tensor,
    units: Tensor | None,
    experts: Tensor | None = None,
) -> None:
    """Turns `[m_tiles, rows, N]` into `[m_tiles, rows, K]`. A negative expert gives anything."""
    gpu = runtime.gpu_for(data.device)
    assert gpu is not None
    (m_tiles, rows, _), channels = dy.shape, layout.m16_tiles * MMA_CHANNELS
    k_ranges = _ranges(layout.k_tiles, config.channels // TILE_K)
    scratch = dy.new_empty(m_tiles * channels * k_ranges[0].stop * TILE_K)
    for k_tiles in k_ranges:
        run(_DequantizeCall(layout, range(k_tiles.start, k_tiles.stop)), (scratch, data, experts))
        shape = m_tiles, channels, (k_tiles.stop - k_tiles.start) * TILE_K
        weights = scratch[: math.prod(shape)].view(shape)[:, : layout.n]
        for span in _ranges(rows, config.tokens):
            out = dx[:, span, k_tiles.start * TILE_K : k_tiles.stop * TILE_K]
            sums = gpu.matmul(dy[:, span], weights)[..., : out.shape[2]]
            if units is None:
                out.copy_(sums)
            else:
                torch.mul(sums, units[:, span], out=out)
            del sums  # before the next ones are made


class _DequantizeCall(NamedTuple):
    """Decodes some k-tiles of the weight, or of each listed expert, to the start of `dense`."""

    layout: TiledLayout
    k_tiles: range

    def record(
        self, recipe: Recipe, _: Choose, dense: Buffer, data: Buffer, experts: Buffer | None
    ) -> None:
        layout, m16_tiles = self.layout, range(self.layout.m16_tiles)
        dequantizer = Dequantizer(layout.weight_tile, dense.dtype, backward=True)
        dequantizer.launch(recipe, layout, data, dense, m16_tiles, self.k_tiles, experts)


def _ranges(count: int, most: int) -> list[slice]:
    """Cuts `count` items into as few ranges as have at most so many, nearly equal in length."""
    step = -(-count // -(-count // most))
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]
