"""The gradients of a matmul's input and of experts' biases, without a dense weight.

On a GPU, `dy @ W` decodes a range of K into scratch memory, and cuBLAS multiplies into float32, for
the reason that scratch.py gives. Each range makes its own columns of the result, so nothing is
added up between them. A float32 `dy` keeps its precision as two 16-bit terms, at the price of a
second matmul; for experts, which always get one from `moe`, it is rounded.

cuBLAS must be told its shapes, and only the device knows how many rows an expert has. So each
expert's rows are cut into *pieces* of one length. Their number has a bound that the host knows, and
a batched matmul multiplies each by its own decoded matrix. A dense weight is a single piece.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from packmul import runtime
from packmul.formats import decode
from packmul.kernels.moe.routing import Grouping, max_m_tiles
from packmul.kernels.quantize.dequantize import Dequantizer, dequantizing
from packmul.layouts.base import Layout
from packmul.layouts.tiles import MMA_CHANNELS, TILE_K, TiledLayout
from packmul.ops import calls, cpu
from packmul.ops.offsets import experts_of_rows, row_ends
from packmul.runtime import Gpu

_SCRATCH_BYTES = 128 << 20  # of decoded weights, and as many of float32
# A decoded weight is 4.5 bytes of traffic, and a token 2 operations. At an H100's 3 TB/s and
# 700 TFLOPS, a matrix takes as long to decode as to multiply by about this many tokens.
_DECODING_TOKENS = 512
_FP16_TOP = 2.0**14  # numbers under twice this round to a finite float16
_EXPONENT_BITS = 0x7F800000


def of_input(
    dy: Tensor, data: Tensor, layout: Layout, dtype: torch.dtype, offsets: Tensor | None
) -> Tensor:
    """`[M, N]` -> `[M, K]` in `dtype`, which is x's unless that was quantized."""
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
    """The float32 sum of each expert's rows, in their order."""
    bounds = pad(row_ends(offsets, len(dy)), (1, 0))
    return torch.segment_reduce(dy.float(), "sum", offsets=bounds, unsafe=True, initial=0)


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
    # About `count + m / length` pieces each take the time of `_DECODING_TOKENS + length` tokens.
    length = min(m, 8 * math.ceil(math.sqrt(_DECODING_TOKENS * m / count) / 8))
    pieces = max_m_tiles(m, length, Grouping(count))
    padded = torch.arange(pieces * length, device=dy.device)

    ends = row_ends(offsets, m)
    padding = -pad(ends, (1, 0)).diff() % length
    shifts = pad(padding.cumsum(0), (1, 0))  # from an expert's rows to those of its pieces
    experts = torch.searchsorted(ends + shifts[1:], padded[::length].contiguous(), right=True)
    # What fills a piece up may be any row, as its result is dropped.
    sources = (padded.view(pieces, length) - shifts[experts, None]).clamp_(max=m - 1)
    rows = (dy.to(half) if half == torch.bfloat16 else dy).index_select(0, sources.flatten())

    dx = dy.new_empty(len(padded) + 1, layout.k, dtype=dtype)
    dx[-1].zero_()  # for the rows after the last expert's
    experts = experts.masked_fill_(experts == count, -1).int()
    _multiply(
        rows.view(pieces, length, -1), data, layout, half, experts, dx[:-1].view(pieces, length, -1)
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
    """`[pieces, rows, N]` -> `[pieces, rows, K]`. A piece of a negative expert gets anything."""
    gpu = runtime.gpu_for(data.device)
    assert gpu is not None
    count = 2 if dy.dtype == torch.float32 and experts is None else 1
    if half == torch.float16:
        factors = data[:, layout.row_scales_offset :][:, : 4 * layout.n].view(torch.float32)
        terms, units = _with_factors(dy, factors if experts is None else factors[experts], count)
    elif dy.dtype == half:
        terms, units = dy[None], None
    else:
        terms, units = dy.new_empty(count, *dy.shape, dtype=half), None
        _round_into(terms, dy)

    pieces, rows, _ = dy.shape
    channels = layout.m16_tiles * MMA_CHANNELS
    block_ranges = _ranges(layout.k_tiles, 2 * channels * TILE_K)
    columns = block_ranges[0].stop * TILE_K
    piece_ranges = _ranges(pieces, 2 * channels * columns)
    row_ranges = _ranges(rows, 4 * count * piece_ranges[0].stop * columns)
    scratch = terms.new_empty(piece_ranges[0].stop * channels * columns)
    for some in piece_ranges:
        for blocks in block_ranges:
            chosen = None if experts is None else experts[some]
            weights = _dequantize(gpu, data, layout, chosen, blocks, scratch)
            for span in row_ranges:
                out = dx[some, span, blocks.start * TILE_K : blocks.stop * TILE_K]
                sums = gpu.matmul(terms[0, some, span], weights)
                if count == 2:
                    sums += gpu.matmul(terms[1, some, span], weights)
                if units is None:
                    out.copy_(sums[..., : out.shape[2]])
                else:
                    torch.mul(sums[..., : out.shape[2]], units[some, span], out=out)
                del sums  # before the next ones are made


def _round_into(terms: Tensor, values: Tensor) -> None:
    """The nearest 16-bit numbers and, if there is a second term, what they leave over."""
    terms[0] = values
    if len(terms) == 2:
        torch.sub(values, terms[0], out=terms[1])


def _with_factors(dy: Tensor, factors: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`dy * factors` as float16 terms, and each row's unit: a power of two that makes it fit."""
    pieces, rows, n = dy.shape
    terms = dy.new_empty(count, *dy.shape, dtype=torch.float16)
    units = dy.new_empty(pieces, rows, 1, dtype=torch.float32)
    for span in _ranges(rows, 4 * pieces * n):
        products = dy[:, span] * factors[:, None]
        largest = torch.linalg.vector_norm(products, math.inf, dim=2, keepdim=True)
        power = (largest.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
        units[:, span] = (power / _FP16_TOP).clamp_(min=torch.finfo(torch.float32).smallest_normal)
        _round_into(terms[:, :, span], products.div_(units[:, span]))
        del products
    return terms, units


def _dequantize(
    gpu: Gpu,
    data: Tensor,
    layout: TiledLayout,
    experts: Tensor | None,
    blocks: slice,
    scratch: Tensor,
) -> Tensor:
    """`[experts, N, columns of these blocks]`, at the start of the scratch."""
    matrices, count = 1 if experts is None else len(experts), blocks.stop - blocks.start
    records, dtype = matrices * layout.m16_tiles * count, scratch.dtype
    if (launch := calls.find(key := (gpu, _dequantize, layout.key, dtype, records))) is None:
        kernel = Dequantizer(layout.weight_tile, dtype, backward=True)
        launch = calls.keep(key, calls.helper(gpu, kernel.program(), kernel.shape(records)))
    launch(dequantizing(layout, data, scratch, slice(0, layout.m16_tiles), blocks, experts))
    dense = scratch[: records * MMA_CHANNELS * TILE_K].view(matrices, -1, count * TILE_K)
    return dense[:, : layout.n]


def _ranges(count: int, item_bytes: int) -> list[slice]:
    """As few as fit the scratch, and nearly equal. Each has at least one item."""
    parts = -(-count // max(1, _SCRATCH_BYTES // item_bytes))
    step = -(-count // parts)
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]
