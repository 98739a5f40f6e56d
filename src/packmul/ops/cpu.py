"""The CPU path: ATen's packed kernels where they are exact, else decoding a block at a time."""

import math
from collections.abc import Iterator
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad

from packmul._torch import int4pack_mm_for_cpu, int8pack_mm
from packmul.formats import FORMATS, Scheme, decode
from packmul.formats.activations import quantize_rows, widen_rows
from packmul.formats.block_scaled import BlockScaled, quantize_blocks, widen_blocks
from packmul.layouts.base import Layout
from packmul.layouts.panels import PanelLayout

# ATen decodes the weight again for every four tokens. Past this many, decoding once is faster
# (one AVX-512 core, weights from 192 x 576 to 4096 x 4096).
_INT4_MAX_TOKENS = 128
_INT8_MAX_TOKENS = 64
_INT4_MAX_GROUP = 256
# The int8 kernel takes K in whole vectors, with aligned loads and no check of either.
_INT8_K_MULTIPLE = 32
_INT8_SCHEME = Scheme(FORMATS["int8"], None, torch.bfloat16, has_zeros=False)
# ATen indexes with int32. These leave room for padding, and for `_INT4_MAX_TOKENS` rows of x or y.
_MAX_SIDE = 2**23
_MAX_ELEMENTS = 2**30


def linear(
    x: Tensor,
    data: Tensor,
    layout: Layout,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    batch_invariant: bool,
    x_scales: Tensor | None,
    offsets: Tensor | None,
) -> Tensor:
    if x.is_meta:
        return x.new_empty(*x.shape[:-1], layout.n, dtype=out_dtype)
    tokens = rounded(x.reshape(-1, x.shape[-1]), layout, x_scales)
    if offsets is None:
        y = _multiply(tokens, data, layout, bias, out_dtype, batch_invariant)
    else:
        y = x.new_zeros(len(tokens), layout.n, dtype=out_dtype)
        for span, matrix, own in spans(data, layout, bias, offsets, len(tokens)):
            y[span] = _multiply(tokens[span], matrix, layout, own, out_dtype, batch_invariant)
    return y.view(*x.shape[:-1], layout.n)


def rounded(x: Tensor, layout: Layout, x_scales: Tensor | None) -> Tensor:
    """Returns the values that meet the weight."""
    if (activations := layout.scheme.activations) is None:
        return x
    if x.itemsize > 1:
        quantize = quantize_blocks if activations.block else quantize_rows
        x, x_scales = quantize(x, activations, x_scales)
    assert x_scales is not None
    if activations.block:
        return widen_blocks(BlockScaled(x, x_scales), activations, layout.k, working_dtype(layout))
    return widen_rows(x, x_scales, working_dtype(layout))


def expert_rows(offsets: Tensor, m: int) -> list[slice]:
    """Returns each expert's rows. An offset is kept within the rows, and from going backwards."""
    ends = accumulate((min(offset, m) for offset in offsets.tolist()), max, initial=0)
    return [slice(*pair) for pair in pairwise(ends)]


def spans(
    data: Tensor, layout: Layout, bias: Tensor | None, offsets: Tensor | None, m: int
) -> Iterator[tuple[slice, Tensor, Tensor | None]]:
    """Yields the rows, the buffer and the bias of each matrix that has rows."""
    if offsets is None:
        yield slice(0, m), data, bias
        return
    for expert, span in enumerate(expert_rows(offsets, m)):
        if span.stop > span.start:
            yield span, data[expert, : layout.nbytes], None if bias is None else bias[expert]


def _multiply(
    x: Tensor,
    data: Tensor,
    layout: Layout,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    batch_invariant: bool,
) -> Tensor:
    if not uses_aten(layout, x.dtype, out_dtype, len(x), batch_invariant):
        return _decode_and_multiply(x, data, layout, bias, out_dtype, batch_invariant)
    if isinstance(layout, PanelLayout):
        y = _aten_int4(x, data, layout)
    else:
        y = _aten_int8(x, data, layout)
    # ATen has rounded the sums already, which costs no more than one ulp of each weight.
    return y if bias is None else y.add_(bias)


def uses_aten(
    layout: Layout, dtype: torch.dtype, out_dtype: torch.dtype, tokens: int, batch_invariant: bool
) -> bool:
    """Tells whether one of ATen's packed kernels, which are fast only in bfloat16, serves it."""
    if not dtype == out_dtype == torch.bfloat16 or layout.wide_scales or tokens == 0:
        return False
    if layout.scheme.activations is not None:
        return False
    if max(layout.n, layout.k) > _MAX_SIDE or layout.n * layout.k > _MAX_ELEMENTS:
        return False
    if isinstance(layout, PanelLayout):
        # This kernel sums each output in the order of K, whatever the batch.
        return tokens <= _INT4_MAX_TOKENS or batch_invariant
    return layout.scheme == _INT8_SCHEME and tokens <= _INT8_MAX_TOKENS and not batch_invariant


def _aten_int4(x: Tensor, data: Tensor, layout: PanelLayout) -> Tensor:
    n, k, offset = layout.padded_n, layout.padded_k, layout.scales_offset
    # ATen wants whole groups, so a short last group means repeating scales for smaller ones.
    size = math.gcd(layout.scheme.group_size or k, k, _INT4_MAX_GROUP)
    scales = data[offset:].view(torch.uint16).view(-1, 1, n)
    # It also wants an offset beside each scale. Ours are zero, so widening makes the pairs, and
    # they need not be resident.
    pairs = scales.expand(-1, min(layout.scheme.group_size or k, k) // size, -1).to(torch.int32)
    pairs = pairs.view(torch.bfloat16).view(-1, n, 2)[: k // size]
    x = x.contiguous() if k == layout.k else pad(x, (0, k - layout.k)).contiguous()
    codes, multiply = data[:offset].view(n, -1), int4pack_mm_for_cpu
    if len(x) <= _INT4_MAX_TOKENS:
        y = multiply(x, codes, size, pairs)
    else:
        y = torch.cat([multiply(part, codes, size, pairs) for part in x.split(_INT4_MAX_TOKENS)])
    return y if n == layout.n else y[:, : layout.n].contiguous()


def _aten_int8(x: Tensor, data: Tensor, layout: Layout) -> Tensor:
    spare = -layout.k % _INT8_K_MULTIPLE
    aligned = x.new_zeros(len(x), layout.k + spare)
    aligned[:, : layout.k] = x
    parts = []
    for _, block in layout.blocks_of(data):
        levels = (block.codes ^ 0x80).view(torch.int8)  # code - 128
        levels = pad(levels, (0, spare)) if spare else levels
        parts.append(int8pack_mm(aligned, levels, block.scales[:, 0]))
    return torch.cat(parts, 1)


def _decode_and_multiply(
    x: Tensor,
    data: Tensor,
    layout: Layout,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    batch_invariant: bool,
) -> Tensor:
    y = x.new_empty(len(x), layout.n, dtype=out_dtype)
    if not len(x):
        return y
    working = working_dtype(layout)
    # BLAS picks its order of summation by shape and alignment. A token by itself, in its own
    # allocation, has the same of both in any batch.
    if batch_invariant:
        batches = [token.to(working, copy=True) for token in x.contiguous().split(1)]
    else:
        batches = [x.to(working)]
    with torch.autocast("cpu", enabled=False):
        for rows, block in layout.blocks_of(data):
            values = decode(layout.scheme, block, working).T
            products = [batch @ values for batch in batches]
            sums = torch.cat(products) if batch_invariant else products[0]
            y[:, rows] = sums if bias is None else sums.add_(bias[rows])
    return y


def working_dtype(layout: Layout) -> torch.dtype:
    """Returns a dtype that holds every decoded weight."""
    return torch.float64 if layout.wide_scales else torch.float32
