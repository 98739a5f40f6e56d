"""The gradients of a matmul's input and of experts' biases, without a dense weight.

On a GPU, `dy @ W` decodes a range of K into scratch memory, and cuBLAS multiplies into float32, for
the reason that matmul.py gives. Each range makes its own columns of the result, so nothing is
added up between them. A float32 `dy` keeps its precision as two 16-bit terms, at the price of a
second matmul; for experts, which always get one from `moe`, it is rounded.

cuBLAS must be told its shapes, and only the device knows how many rows an expert has. So each
expert's rows are cut into M-tiles of one length. Their number has a bound that the host knows, and
a batched matmul multiplies each by its own decoded matrix. A dense weight is a single M-tile.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from packmul import runtime
from packmul.formats import decode
from packmul.kernels.launch import Buffer, Recipe
from packmul.kernels.moe.routing import Grouping, max_m_tiles
from packmul.kernels.quantize.dequantize import Dequantizer
from packmul.layouts.base import Layout
from packmul.layouts.tiles import MMA_CHANNELS, TILE_K, TiledLayout
from packmul.ops import cpu
from packmul.ops.prepared import Choose, run

_SCRATCH_BYTES = 128 << 20  # of decoded weights, and as many of float32
# A decoded weight is 4.5 bytes of traffic, and a token 2 operations. At an H100's 3 TB/s and
# 700 TFLOPS, a matrix takes as long to decode as to multiply by about this many tokens.
_DECODING_TOKENS = 512
_FP16_TOP = 2.0**14  # numbers under twice this round to a finite float16
_EXPONENT_BITS = 0x7F800000


def of_input(
    dy: Tensor, data: Tensor, layout: Layout, dtype: torch.dtype, offsets: Tensor | None
) -> Tensor:
    """Turns `[M, N]` into `[M, K]` in `dtype`, which is x's unless that was quantized."""
    if dy.is_meta or not len(dy):
        return dy.new_empty(len(dy), layout.k, dtype=dtype)
    # Where x was rounded to 8 bits or fewer, bfloat16 is precise enough, and holds any scale.
    half = dtype if layout.scheme.activations is None else torch.bfloat16
    if type(layout) is not TiledLayout or (layout.wide_scales and half == torch.float16):
        return _in_torch(dy, data, layout, offsets).to(dtype)
    with torch.autocast(dy.device.type, enabled=False):
        if offsets is not None:
            return _by_expert(dy, data, layout, half, dtype, offsets)
        dx = dy.new_empty(len(dy), layout.k, dtype=dtype)
        _multiply(dy[None], data[None], layout, half, None, dx[None])
        return dx


def of_biases(dy: Tensor, offsets: Tensor) -> Tensor:
    """Returns the float32 sum of each expert's rows, in their order."""
    bounds = pad(_row_ends(offsets, len(dy)), (1, 0))
    return torch.segment_reduce(dy.float(), "sum", offsets=bounds, unsafe=True, initial=0)


def experts_of_rows(offsets: Tensor, m: int) -> Tensor:
    """Returns each row's expert. The rows after the last one's get the number of experts."""
    rows = torch.arange(m, device=offsets.device)
    return torch.searchsorted(offsets.long().cummax(0).values, rows, right=True)


def _row_ends(offsets: Tensor, m: int) -> Tensor:
    """Keeps the offsets within the rows, and from going backwards."""
    return offsets.long().clamp(0, m).cummax(0).values


def _in_torch(dy: Tensor, data: Tensor, layout: Layout, offsets: Tensor | None) -> Tensor:
    """Decodes a block of rows at a time. With offsets it waits for the device."""
    working = cpu.working_dtype(layout)
    dx = dy.new_zeros(len(dy), layout.k, dtype=working)
    for span, matrix, _ in cpu.spans(data, layout, None, offsets, len(dy)):
        for rows, block in layout.blocks_of(matrix):
            dx[span].addmm_(dy[span, rows].to(working), decode(layout.scheme, block, working))
    return dx


def _by_expert(
    dy: Tensor,
    data: Tensor,
    layout: TiledLayout,
    half: torch.dtype,
    dtype: torch.dtype,
    offsets: Tensor,
) -> Tensor:
    m, count = len(dy), len(offsets)
    # About `count + m / length` M-tiles each take the time of `_DECODING_TOKENS + length` tokens.
    length = min(m, 8 * math.ceil(math.sqrt(_DECODING_TOKENS * m / count) / 8))
    m_tiles = max_m_tiles(m, length, Grouping(count))
    padded = torch.arange(m_tiles * length, device=dy.device)

    ends = _row_ends(offsets, m)
    padding = -pad(ends, (1, 0)).diff() % length
    shifts = pad(padding.cumsum(0), (1, 0))  # from an expert's rows to those of its M-tiles
    experts = torch.searchsorted(ends + shifts[1:], padded[::length].contiguous(), right=True)
    # What fills an M-tile up may be any row, as its result is dropped.
    sources = (padded.view(m_tiles, length) - shifts[experts, None]).clamp_(max=m - 1)
    rows = (dy.to(half) if half == torch.bfloat16 else dy).index_select(0, sources.flatten())

    dx = dy.new_empty(len(padded) + 1, layout.k, dtype=dtype)
    dx[-1].zero_()  # for the rows after the last expert's
    experts = experts.masked_fill_(experts == count, -1).int()
    _multiply(
        rows.view(m_tiles, length, -1),
        data,
        layout,
        half,
        experts,
        dx[:-1].view(m_tiles, length, -1),
    )
    owners = experts_of_rows(offsets, m)
    places = (padded[:m] + shifts[owners]).masked_fill_(owners == count, len(padded))
    return dx.index_select(0, places)


def _multiply(
    dy: Tensor,
    data: Tensor,
    layout: TiledLayout,
    half: torch.dtype,
    experts: Tensor | None,
    dx: Tensor,
) -> None:
    """Turns `[m_tiles, rows, N]` into `[m_tiles, rows, K]`. A negative expert gives anything."""
    gpu = runtime.gpu_for(data.device)
    assert gpu is not None
    count = 2 if dy.dtype == torch.float32 and experts is None else 1
    if half == torch.float16:
        row_scales = data[:, layout.row_scales_offset :][:, : 4 * layout.n].view(torch.float32)
        terms, units = _with_row_scales(
            dy, row_scales if experts is None else row_scales[experts], count
        )
    elif dy.dtype == half:
        terms, units = dy[None], None
    else:
        terms, units = dy.new_empty(count, *dy.shape, dtype=half), None
        _round_into(terms, dy)

    m_tiles, rows, _ = dy.shape
    channels = layout.m16_tiles * MMA_CHANNELS
    k_ranges = _ranges(layout.k_tiles, 2 * channels * TILE_K)
    columns = k_ranges[0].stop * TILE_K
    m_tile_ranges = _ranges(m_tiles, 2 * channels * columns)
    row_ranges = _ranges(rows, 4 * count * m_tile_ranges[0].stop * columns)
    scratch = terms.new_empty(m_tile_ranges[0].stop * channels * columns)
    for some in m_tile_ranges:
        for k_tiles in k_ranges:
            chosen = None if experts is None else experts[some]
            run(
                _DequantizeCall(layout, range(k_tiles.start, k_tiles.stop)), (scratch, data, chosen)
            )
            shape = some.stop - some.start, channels, (k_tiles.stop - k_tiles.start) * TILE_K
            weights = scratch[: math.prod(shape)].view(shape)[:, : layout.n]
            for span in row_ranges:
                out = dx[some, span, k_tiles.start * TILE_K : k_tiles.stop * TILE_K]
                sums = gpu.matmul(terms[0, some, span], weights)
                if count == 2:
                    sums += gpu.matmul(terms[1, some, span], weights)
                if units is None:
                    out.copy_(sums[..., : out.shape[2]])
                else:
                    torch.mul(sums[..., : out.shape[2]], units[some, span], out=out)
                del sums  # before the next ones are made


def _round_into(terms: Tensor, values: Tensor) -> None:
    """Stores the nearest 16-bit numbers and, if there is a second term, what they leave over."""
    terms[0] = values
    if len(terms) == 2:
        torch.sub(values, terms[0], out=terms[1])


def _with_row_scales(dy: Tensor, row_scales: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Returns `dy * row_scales` as float16 terms, and the power of two that makes each row fit."""
    m_tiles, rows, n = dy.shape
    terms = dy.new_empty(count, *dy.shape, dtype=torch.float16)
    units = dy.new_empty(m_tiles, rows, 1, dtype=torch.float32)
    for span in _ranges(rows, 4 * m_tiles * n):
        products = dy[:, span] * row_scales[:, None]
        largest = torch.linalg.vector_norm(products, math.inf, dim=2, keepdim=True)
        power = (largest.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
        units[:, span] = (power / _FP16_TOP).clamp_(min=torch.finfo(torch.float32).smallest_normal)
        _round_into(terms[:, :, span], products.div_(units[:, span]))
        del products
    return terms, units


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


def _ranges(count: int, item_bytes: int) -> list[slice]:
    """Cuts `count` items into as few ranges as fit the scratch, nearly equal and never empty."""
    parts = -(-count // max(1, _SCRATCH_BYTES // item_bytes))
    step = -(-count // parts)
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]
