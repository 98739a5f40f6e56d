"""The checks that the arguments of a matmul pass before anything is launched."""

import torch
from torch import Tensor

from packmul.layouts.base import Layout
from packmul.layouts.tiles import TiledLayout
from packmul.ops.activations import Packed, XScales, check_scales, check_width
from packmul.weight.checks import check_dense, check_flag, check_float, check_operand, check_weight
from packmul.weight.tensor import Weight


def check_tensors(
    x: Tensor, w: Packed, bias: Tensor | None, x_scales: XScales, offsets: Tensor | None
) -> Tensor | None:
    """Returns x's scales as the operators take them."""
    (*lead, _), device, n, k = w._packed.shape, w._packed.device, w._cell.layout.n, w._cell.k
    if offsets is None and lead:
        raise ValueError(f"w has shape {[*lead, n, k]}; for experts, call grouped_linear or moe")
    if offsets is not None:
        if x.dim() != 2:
            raise ValueError(f"x has shape {list(x.shape)}; it must be [M, {k}]")
        check_indices("offsets", offsets, device)
        if list(offsets.shape) != lead:
            raise ValueError(
                f"offsets has shape {list(offsets.shape)}; it must be {lead}, "
                "with the end of each expert's rows"
            )
    check_width(x, w)
    if x.device != device:
        raise ValueError(f"x is on {x.device}; it must be on the weight's device, {device}")
    scales = check_scales(x, w, x_scales)
    if bias is not None:
        check_operand("bias", bias, [*lead, n], device)
    return scales


def check_out(
    out: Tensor, shape: list[int] | None, dtype: torch.dtype, device: torch.device, learns: bool
) -> None:
    """With an epilogue there is no `shape`, and `check_fit` does the rest once it is traced."""
    if check_dense("out", out).device != device:
        raise ValueError(f"out is on {out.device}; it must be with the weight, on {device}")
    if learns:
        raise ValueError("out is given, but an argument requires grad; omit out, or use no_grad()")
    if shape is None:
        return
    check_operand("out", out, shape, device)
    if out.dtype != dtype:
        raise TypeError(f"out.dtype is {out.dtype}; it must be {dtype}, or pass it as out_dtype")
    if not out.is_contiguous():
        for size, stride in zip(shape, out.stride(), strict=True):
            if size > 1 and stride == 0:
                raise ValueError(f"out has strides {out.stride()}; its elements must not overlap")


def check_options(
    layout: Layout, out_dtype: object, batch_invariant: object, *configs: object
) -> None:
    check_float("out_dtype", out_dtype)
    check_flag("batch_invariant", batch_invariant)
    for config in configs:
        if config is not None and not isinstance(config, str):
            raise TypeError(f"config is {config!r}; it must be a string from explain, or None")
        if config is not None and not isinstance(layout, TiledLayout):
            raise ValueError(
                f"config is {config!r}; it names a GPU kernel, so on a CPU it must be None"
            )


def check_experts(name: str, w: Weight) -> None:
    check_weight(name, w)
    if w._packed.dim() != 2:
        raise ValueError(f"{name} has shape {list(w.shape)}; it must be [E, N, K]")


def check_indices(name: str, indices: Tensor, device: torch.device) -> None:
    if check_dense(name, indices).dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name}.dtype is {indices.dtype}; it must be torch.int32 or torch.int64")
    if indices.device != device:
        raise ValueError(f"{name} is on {indices.device}; it must be with the weight, on {device}")
