"""The gradients of a matmul's input and of experts' biases, without a dense weight.

On a GPU, `dy @ W` is a matmul like any other, for which the planner picks a kernel that reads the
packed weights (kernels/gemm/backward.py), or cuBLAS (scratch_gradients.py). Either takes 16 bits.
A float32 `dy` keeps its precision as two such terms, at the price of twice the rows; for experts,
which always get one from `moe`, it is rounded.
"""

import functools
import math
from typing import NamedTuple, cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from packmul.formats import decode
from packmul.kernels import UnpackKernel
from packmul.kernels.gemm.backward import takes_row_scales
from packmul.kernels.gemm.cublas import SCRATCH_BYTES
from packmul.kernels.launch import Buffer, Recipe
from packmul.kernels.moe.routing import Grouping, cut_rows
from packmul.layouts.base import Layout
from packmul.layouts.text import layout_from_text
from packmul.layouts.tiles import TiledLayout
from packmul.ops import cpu, scratch_gradients
from packmul.ops.matmul import Matmul, Weights, plain_epilogue
from packmul.ops.offsets import experts_of_rows, row_ends
from packmul.ops.prepared import Choose, run

_FP16_TOP = 2.0**14  # numbers under twice this round to a finite float16
_EXPONENT_BITS = 0x7F800000


def of_input(
    dy: Tensor,
    data: Tensor,
    text: str,
    dtype: torch.dtype,
    offsets: Tensor | None,
    config: str | None = None,
) -> Tensor:
    """Turns `[..., N]` into `[..., K]` in `dtype`, which is x's unless that was quantized."""
    layout = layout_from_text(text)
    if dy.is_meta or not dy.numel():
        return dy.new_empty(*dy.shape[:-1], layout.k, dtype=dtype)
    half, call = gradient_type(layout, dtype), BackwardCall(text, dtype, config)
    if type(layout) is not TiledLayout or (layout.wide_scales and half == torch.float16):
        dx = _in_torch(dy.reshape(-1, layout.n), data, layout, offsets).to(dtype)
    elif dy.dtype == half and takes_row_scales(half):
        return cast(Tensor, run(call, (dy, data, None, offsets)))
    else:
        dx = _in_terms(call, dy.reshape(-1, layout.n), data, half, offsets)
    return dx.view(*dy.shape[:-1], layout.k)


def gradient_type(layout: Layout, dtype: torch.dtype) -> torch.dtype:
    """Where x was rounded to 8 bits or fewer, bfloat16 is precise enough, and holds any scale."""
    return dtype if layout.scheme.activations is None else torch.bfloat16


def of_biases(dy: Tensor, offsets: Tensor) -> Tensor:
    """Returns the float32 sum of each expert's rows, in their order."""
    bounds = pad(row_ends(offsets, len(dy)), (1, 0))
    return torch.segment_reduce(dy.float(), "sum", offsets=bounds, unsafe=True, initial=0)


class BackwardCall(NamedTuple):
    """Multiplies a 16-bit `[..., N]` by the weight. In float16, each row also has a unit."""

    text: str  # of the layout
    out_dtype: torch.dtype
    config: str | None

    def record(
        self,
        recipe: Recipe,
        choose: Choose,
        dy: Buffer,
        data: Buffer,
        units: Buffer | None,
        offsets: Buffer | None,
    ) -> None:
        weights = Weights(self.text, data, None, False, self.config, backward=True)
        layout, m = weights.layout, dy.rows
        dx = recipe.output((*dy.shape[:-1], layout.k), self.out_dtype)
        grouping = Grouping(offsets.shape[0]) if offsets else None
        matmul = Matmul(recipe, choose, weights, m, dy.dtype, plain_epilogue(dx), grouping)
        if isinstance(kernel := matmul.kernel, UnpackKernel):
            route = scratch_gradients.of_experts if offsets else scratch_gradients.of_matrix
            buffers = filter(None, (offsets, dy, data, dx, units))
            recipe.in_torch(functools.partial(route, layout, kernel.config), *buffers)
            return
        matmul.read(dy, units)
        routing = offsets and cut_rows(recipe, recipe.contiguous(offsets), m, matmul.tile_tokens)
        matmul.launch_plain(dx, routing)


def _in_terms(
    call: BackwardCall, dy: Tensor, data: Tensor, half: torch.dtype, offsets: Tensor | None
) -> Tensor:
    """Multiplies an `[M, N]` that first has to be rounded to `half`, or rescaled."""
    count = 2 if dy.dtype == torch.float32 and offsets is None else 1
    if takes_row_scales(half):
        terms, units = dy.new_empty(count, *dy.shape, dtype=half), None
        _round_into(terms, dy)
    else:
        layout = cast(TiledLayout, layout_from_text(call.text))
        terms, units = _with_row_scales(dy, data, layout, offsets, count)
    if count == 1:
        return cast(Tensor, run(call, (terms[0], data, units, offsets)))
    inputs = terms.flatten(0, 1), data, None if units is None else units.repeat(2, 1), offsets
    first, second = run(call._replace(out_dtype=torch.float32), inputs).chunk(2)
    return torch.add(first, second, out=torch.empty_like(first, dtype=call.out_dtype))


def _in_torch(dy: Tensor, data: Tensor, layout: Layout, offsets: Tensor | None) -> Tensor:
    """Decodes a block of rows at a time. With offsets it waits for the device."""
    working = cpu.working_dtype(layout)
    dx = dy.new_zeros(len(dy), layout.k, dtype=working)
    for span, matrix, _ in cpu.spans(data, layout, None, offsets, len(dy)):
        for rows, block in layout.blocks_of(matrix):
            dx[span].addmm_(dy[span, rows].to(working), decode(layout.scheme, block, working))
    return dx


def _round_into(terms: Tensor, values: Tensor) -> None:
    """Stores the nearest 16-bit numbers and, if there is a second term, what they leave over."""
    terms[0] = values
    if len(terms) == 2:
        torch.sub(values, terms[0], out=terms[1])


def _with_row_scales(
    dy: Tensor, data: Tensor, layout: TiledLayout, offsets: Tensor | None, count: int
) -> tuple[Tensor, Tensor]:
    """Returns `dy * row_scales` as float16 terms, and the power of two that makes each row fit."""
    (m, n), start = dy.shape, layout.row_scales_offset
    row_scales = data[..., start : start + 4 * n].view(torch.float32)
    experts = None if offsets is None else experts_of_rows(offsets, m).clamp_(max=len(offsets) - 1)
    terms = dy.new_empty(count, m, n, dtype=torch.float16)
    units = dy.new_empty(m, 1, dtype=torch.float32)
    for first in range(0, m, step := max(1, SCRATCH_BYTES // (4 * n))):
        span = slice(first, first + step)
        products = dy[span] * (row_scales if experts is None else row_scales[experts[span]])
        largest = torch.linalg.vector_norm(products, math.inf, dim=1, keepdim=True)
        power = (largest.view(torch.int32) & _EXPONENT_BITS).view(torch.float32)
        units[span] = (power / _FP16_TOP).clamp_(min=torch.finfo(torch.float32).smallest_normal)
        _round_into(terms[:, span], products.div_(units[span]))
        del products
    return terms, units
