"""`grouped_linear`: rows in the order of their experts, each multiplied by its own."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from packmul.ops.linear import XScales, checked_linear
from packmul.weight import Weight
from packmul.weight.checks import check_dense, check_weight


def grouped_linear(
    x: Tensor,
    experts: Weight,
    offsets: Tensor,
    bias: Tensor | None = None,
    *,
    epilogue: Callable[..., Any] | None = None,
    operands: Sequence[Tensor | float] = (),
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    x_scales: XScales = None,
    batch_invariant: bool = False,
    config: str | None = None,
) -> Any:
    """Multiplies rows `offsets[e - 1]` to `offsets[e]` of x by expert `e`, as `linear` would.

    The host never reads the offsets, so they cannot be checked. One that is out of range counts as
    0 or M, and one below an earlier one as that one. Rows after the last get sums of zero.

    Args:
        x: `[M, K]`.
        experts: `[E, N, K]`.
        offsets: int32 or int64 `[E]` on x's device: where each expert's rows end.
        bias: `[E, N]`.

    The other arguments are those of `linear`. An epilogue sees all `[M, N]` sums as one matrix.
    """
    check_experts("experts", experts)
    if check_dense("x", x).dim() != 2:
        raise ValueError(f"x has shape {list(x.shape)}; it must be [M, {experts._cell.k}]")
    check_indices("offsets", offsets, experts._packed.device)
    if offsets.shape != experts._packed.shape[:1]:
        raise ValueError(
            f"offsets has shape {list(offsets.shape)}; it must be [{len(experts)}], "
            "with the end of each expert's rows"
        )
    options = out, out_dtype, batch_invariant, config
    return checked_linear(x, experts, bias, x_scales, offsets, epilogue, operands, *options)


def check_experts(name: str, w: Weight) -> None:
    check_weight(name, w)
    if w._packed.dim() != 2:
        raise ValueError(f"{name} has shape {list(w.shape)}; it must be [E, N, K]")


def check_indices(name: str, indices: Tensor, device: torch.device) -> None:
    if check_dense(name, indices).dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name}.dtype is {indices.dtype}; it must be torch.int32 or torch.int64")
    if indices.device != device:
        raise ValueError(f"{name} is on {indices.device}; it must be with the weight, on {device}")
