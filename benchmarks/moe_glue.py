"""What a library of grouped matmuls needs around them to make a layer, as Triton kernels.

A pair is a token and one of its experts, numbered `token * top_k + choice`. No step takes more
launches than it does in vLLM. With `pdl`, each kernel starts before the last has ended.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

_FEW_PAIRS = 128  # up to here one program ranks the pairs by comparing each with every other
_CHUNK = 512  # pairs that a program ranks beyond that
_COLUMNS = 1024  # 16 bytes for each of 128 threads


class Tiles(NamedTuple):
    """Holds the pairs by expert. Each expert's are padded to M-tiles, with the number of pairs."""

    pairs: Tensor
    experts: Tensor  # of each tile
    length: Tensor  # how much of `pairs` is in use


class Sorted(NamedTuple):
    """Holds the pairs by expert, without padding."""

    rows: Tensor  # of each pair
    experts: Tensor  # of each row
    offsets: Tensor  # each expert's first row, and the end


@triton.jit
def _follow(PDL: tl.constexpr):
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def _count(
    ids, counts, ranks,
    PAIRS: tl.constexpr, EXPERTS: tl.constexpr, CHUNK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Counts a chunk's pairs by expert, and numbers each among those of its expert."""
    _follow(PDL)
    pair = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    expert = tl.load(ids + pair, pair < PAIRS, 0)
    counts += tl.program_id(0) * EXPERTS
    tl.store(counts + tl.arange(0, EXPERTS), 0)
    tl.debug_barrier()
    rank = tl.atomic_add(counts + expert, 1, pair < PAIRS, sem="relaxed")
    tl.store(ranks + pair, rank, pair < PAIRS)


@triton.jit
def _rank(ids, counts, ranks, PAIRS: tl.constexpr, EXPERTS: tl.constexpr, CHUNK: tl.constexpr,
          CHUNKS: tl.constexpr):  # fmt: skip
    """Returns a chunk's pairs, their experts, their ranks in those, and every expert's size."""
    pair = tl.program_id(0) * CHUNK + tl.arange(0, CHUNK)
    expert = tl.load(ids + pair, pair < PAIRS, 0).to(tl.int32)
    every = tl.arange(0, EXPERTS)
    if counts is None:
        earlier = (expert[None, :] == expert[:, None]) & (pair[None, :] < pair[:, None])
        rank = tl.sum(earlier.to(tl.int32), 1)
        sizes = tl.sum(((expert[None, :] == every[:, None]) & (pair < PAIRS)).to(tl.int32), 1)
    else:
        chunk = tl.arange(0, CHUNKS)[:, None]
        table = tl.load(counts + chunk * EXPERTS + every, chunk * CHUNK < PAIRS, 0)
        before = tl.sum(tl.where(chunk < tl.program_id(0), table, 0), 0)
        rank = tl.load(ranks + pair, pair < PAIRS, 0) + tl.gather(before, expert, 0)
        sizes = tl.sum(table, 0)
    return pair, expert, rank, sizes


@triton.jit
def _tile(pair, expert, rank, sizes, pairs, experts, length, PAIRS: tl.constexpr,
          TILE: tl.constexpr):  # fmt: skip
    padded = (sizes + TILE - 1) // TILE * TILE
    starts = tl.cumsum(padded, 0) - padded
    row = tl.gather(starts, expert, 0) + rank
    tl.store(pairs + row, pair, pair < PAIRS)
    tl.store(experts + row // TILE, expert, (pair < PAIRS) & (rank % TILE == 0))
    for gap in range(tl.program_id(0), TILE - 1, tl.num_programs(0)):
        tl.store(pairs + starts + sizes + gap, PAIRS, sizes + gap < padded)
    if tl.program_id(0) == 0:
        tl.store(length, tl.sum(padded))


@triton.jit
def _align(
    ids, counts, ranks, pairs, experts, length, other_pairs, other_experts, other_length,
    TILE: tl.constexpr, OTHER_TILE: tl.constexpr, PAIRS: tl.constexpr, EXPERTS: tl.constexpr,
    CHUNK: tl.constexpr, CHUNKS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    _follow(PDL)
    pair, expert, rank, sizes = _rank(ids, counts, ranks, PAIRS, EXPERTS, CHUNK, CHUNKS)
    _tile(pair, expert, rank, sizes, pairs, experts, length, PAIRS, TILE)
    if OTHER_TILE != TILE:
        _tile(
            pair, expert, rank, sizes, other_pairs, other_experts, other_length, PAIRS, OTHER_TILE
        )


@triton.jit
def _sort(
    ids, counts, ranks, rows, experts, offsets, PAIRS: tl.constexpr, EXPERTS: tl.constexpr,
    CHUNK: tl.constexpr, CHUNKS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    _follow(PDL)
    pair, expert, rank, sizes = _rank(ids, counts, ranks, PAIRS, EXPERTS, CHUNK, CHUNKS)
    starts = tl.cumsum(sizes, 0) - sizes
    row = tl.gather(starts, expert, 0) + rank
    tl.store(rows + pair, row, pair < PAIRS)
    tl.store(experts + row, expert, pair < PAIRS)
    if tl.program_id(0) == 0:
        tl.store(offsets + tl.arange(0, EXPERTS), starts)
        tl.store(offsets + EXPERTS, PAIRS)


@triton.jit
def _permute(
    x, rows, out,
    WIDTH: tl.constexpr, TOP_K: tl.constexpr, COLUMNS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    _follow(PDL)
    token, column = tl.program_id(1), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    row = tl.load(rows + token * TOP_K + tl.arange(0, TOP_K))[:, None]
    values = tl.load(x + token * WIDTH + column, column < WIDTH)
    tl.store(out + row * WIDTH + column, values[None, :], (column < WIDTH)[None, :])


@triton.jit
def _halves(words):
    """Returns the two bfloat16 of each int32."""
    return (words << 16).to(tl.float32, bitcast=True), (words & -65536).to(tl.float32, bitcast=True)


@triton.jit
def _gate(
    y, bias, experts, out,
    WIDTH: tl.constexpr, CLAMPED: tl.constexpr, COLUMNS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    _follow(PDL)
    parts: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    row = tl.program_id(0) // parts
    column = tl.program_id(0) % parts * COLUMNS + tl.arange(0, COLUMNS)
    gate, up = _halves(tl.load(y + row * WIDTH + column, column < WIDTH))
    if bias is not None:
        bias += tl.load(experts + row) * WIDTH
        gate_bias, up_bias = _halves(tl.load(bias + column, column < WIDTH))
        gate, up = gate + gate_bias, up + up_bias
    if CLAMPED:
        gate = tl.minimum(gate, 7.0)
        gated = gate * tl.sigmoid(1.702 * gate) * (tl.clamp(up, -7.0, 7.0) + 1)
    else:
        gated = gate * tl.sigmoid(gate) * up
    tl.store(out + row * WIDTH + column, gated, column < WIDTH)


@triton.jit
def _combine(
    y, weights, rows, bias, ids, out,
    WIDTH: tl.constexpr, TOP_K: tl.constexpr, COLUMNS: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    _follow(PDL)
    token, column = tl.program_id(1), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros([COLUMNS], tl.float32)
    for choice in tl.static_range(TOP_K):
        pair = token * TOP_K + choice
        row = pair if rows is None else tl.load(rows + pair)
        values = tl.load(y + row * WIDTH + column, column < WIDTH).to(tl.float32)
        if bias is not None:
            values += tl.load(bias + tl.load(ids + pair) * WIDTH + column, column < WIDTH)
        total += tl.load(weights + pair) * values
    tl.store(out + token * WIDTH + column, total, column < WIDTH)


class Glue:
    """The number of experts and `top_k` must be powers of two, and tokens at most 65,535."""

    def __init__(self, experts: int, pdl: bool) -> None:
        self._experts = experts
        self._launch = {"PDL": pdl, "launch_pdl": pdl}

    def align(self, ids: Tensor, tile: int, other_tile: int) -> tuple[Tiles, Tiles]:
        """Makes the M-tiles of two matmuls that gather and scatter their own rows."""

        def empty(tile: int) -> Tiles:
            most = ids.numel() // tile + min(ids.numel(), self._experts)
            return Tiles(_integers(ids, most * tile), _integers(ids, most), _integers(ids, 1))

        first = empty(tile)
        second = first if other_tile == tile else empty(other_tile)
        self._route(_align, ids, *first, *second, tile, other_tile)
        return first, second

    def sort(self, ids: Tensor) -> Sorted:
        pairs = ids.numel()
        order = Sorted(*(_integers(ids, size) for size in (pairs, pairs, self._experts + 1)))
        self._route(_sort, ids, *order)
        return order

    def permute(self, x: Tensor, order: Sorted) -> Tensor:
        """Copies each token to the rows of its pairs."""
        (tokens, width), pairs = x.shape, len(order.rows)
        out = x.new_empty(pairs, width)
        grid = triton.cdiv(width, _COLUMNS), tokens
        _permute[grid](x, order.rows, out, width, pairs // tokens, _COLUMNS, **self._launch)
        return out

    def gate(
        self, y: Tensor, clamped: bool, bias: Tensor | None = None, order: Sorted | None = None
    ) -> Tensor:
        """Applies SwiGLU to interleaved channels. A bias needs the order."""
        words = y.view(torch.int32)
        rows, width = words.shape
        out = y.new_empty(rows, width)
        biases = (None, None) if bias is None else (bias.view(torch.int32), order.experts)
        grid = (rows * triton.cdiv(width, _COLUMNS),)
        _gate[grid](words, *biases, out, width, clamped, _COLUMNS, **self._launch)
        return out

    def combine(
        self,
        y: Tensor,
        ids: Tensor,
        weights: Tensor,
        order: Sorted | None = None,
        bias: Tensor | None = None,
    ) -> Tensor:
        """Sums each token's weighted rows, which lie in `order` or else by pair."""
        (tokens, top_k), width = ids.shape, y.shape[1]
        out = y.new_empty(tokens, width)
        rows = None if order is None else order.rows
        grid = triton.cdiv(width, _COLUMNS), tokens
        _combine[grid](y, weights, rows, bias, ids, out, width, top_k, _COLUMNS, **self._launch)
        return out

    def _route(self, kernel: triton.JITFunction, ids: Tensor, *arguments: object) -> None:
        pairs, counts, ranks = ids.numel(), None, None
        chunk = _CHUNK if pairs > _FEW_PAIRS else triton.next_power_of_2(pairs)
        chunks = triton.cdiv(pairs, chunk)
        sizes = pairs, self._experts, chunk
        warps = min(8, triton.cdiv(chunk * max(chunk, self._experts), 256))
        launch = {"num_warps": warps, **self._launch}
        if pairs > _FEW_PAIRS:
            counts, ranks = _integers(ids, chunks * self._experts), _integers(ids, pairs)
            _count[(chunks,)](ids, counts, ranks, *sizes, **launch)
        kernel[(chunks,)](
            ids, counts, ranks, *arguments, *sizes, triton.next_power_of_2(chunks), **launch
        )


def _integers(like: Tensor, size: int) -> Tensor:
    return like.new_empty(size, dtype=torch.int32)
