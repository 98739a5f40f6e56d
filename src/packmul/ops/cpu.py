"""The CPU path: ATen's int4 kernel where it is exact, else decoding a block of rows at a time."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from packmul.formats import decode
from packmul.layouts.base import Layout
from packmul.layouts.panels import PanelLayout

# ATen decodes the weight again for every four tokens. Past this many, decoding once is faster.
_ATEN_MAX_TOKENS = 128
_ATEN_MAX_GROUP = 256


def linear(
    x: Tensor,
    data: Tensor,
    layout: Layout,
    bias: Tensor | None,
    out: Tensor | None,
    out_dtype: torch.dtype,
    batch_invariant: bool,
) -> Tensor:
    tokens = x.reshape(-1, layout.k)
    if uses_aten(layout, x.dtype, out_dtype, len(tokens), batch_invariant):
        assert isinstance(layout, PanelLayout)
        y = _aten_int4(tokens, data, layout)
        if bias is not None:
            y += bias
    else:
        y = _decode_and_multiply(tokens, data, layout, bias, out_dtype, batch_invariant)
    y = y.view(*x.shape[:-1], layout.n)
    # Only now, because `out` may overlap x or the bias.
    return y if out is None else out.copy_(y)


def uses_aten(
    layout: Layout, dtype: torch.dtype, out_dtype: torch.dtype, tokens: int, batch_invariant: bool
) -> bool:
    """Whether ATen's int4 kernel serves this call. It sums each output in the order of K."""
    return (
        isinstance(layout, PanelLayout)
        and dtype == out_dtype == torch.bfloat16
        and not layout.wide_scales
        and tokens > 0
        and (tokens <= _ATEN_MAX_TOKENS or batch_invariant)
        # It indexes with int32.
        and max(layout.padded_n, tokens) * max(layout.padded_n, layout.padded_k) < 2**31
    )


def _aten_int4(x: Tensor, data: Tensor, layout: PanelLayout) -> Tensor:
    n, k, offset = layout.padded_n, layout.padded_k, layout.scales_offset
    # ATen wants whole groups, so a short last group means repeating scales for smaller ones.
    size = math.gcd(layout.scheme.group_size or _ATEN_MAX_GROUP, k)
    scales = data[offset:].view(torch.uint16).view(-1, 1, n)
    # It also wants an offset beside each scale. Ours are zero, so widening makes the pairs, and
    # they need not be resident.
    pairs = scales.expand(-1, (layout.scheme.group_size or k) // size, -1).to(torch.int32)
    pairs = pairs.view(torch.bfloat16).view(-1, n, 2)[: k // size]
    x = x.contiguous() if k == layout.k else pad(x, (0, k - layout.k)).contiguous()
    y = torch._weight_int4pack_mm_for_cpu(x, data[:offset].view(n, -1), size, pairs)
    return y if n == layout.n else y[:, : layout.n].contiguous()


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
    """A dtype that holds every decoded weight."""
    return torch.float64 if getattr(layout, "wide_scales", False) else torch.float32
