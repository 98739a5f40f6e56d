"""`linear`: checks a call, and sends it down the shortest route that torch's state allows."""

from collections.abc import Callable, Sequence
from typing import Any, overload

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled, _is_tracing, _len_torch_dispatch_stack
from torch.compiler import is_dynamo_compiling
from torch.nn.functional import pad

from packmul.formats import ACTIVATION_GROUP, FLOAT_DTYPES
from packmul.formats.activations import FP4
from packmul.layouts.base import Layout
from packmul.layouts.tiles import TiledLayout
from packmul.ops import block_scaled, fused, operators, shortcut
from packmul.ops.offsets import experts_of_rows
from packmul.weight.checks import (
    HALF_DTYPES,
    PLAIN_TYPES,
    check_dense,
    check_flag,
    check_float,
    check_operand,
    check_weight,
)
from packmul.weight.order import gather
from packmul.weight.tensor import Weight, implements

XScales = Tensor | tuple[Tensor, Tensor] | None

_SEQUENCES = (tuple, list)


@overload
def linear(
    x: Tensor,
    w: Weight,
    bias: Tensor | None = None,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    x_scales: XScales = None,
    batch_invariant: bool = False,
    config: str | None = None,
) -> Tensor: ...


@overload
def linear(
    x: Tensor,
    w: Weight,
    bias: Tensor | None = None,
    *,
    epilogue: Callable[..., Any] | None,
    operands: Sequence[Tensor | float] = (),
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    x_scales: XScales = None,
    batch_invariant: bool = False,
    config: str | None = None,
) -> Any: ...


def linear(
    x: Tensor,
    w: Weight,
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
    """Computes `epilogue(x @ w.T + bias, *operands)`, accumulating in float32.

    Args:
        x: `[..., K]` with any strides, in float16 or bfloat16; on the CPU also float32. A weight
            with `activations` rounds it to them, or takes it in their dtype, with `x_scales`.
            In FP4 that is `[..., ceil(K / 2)]`.
        w: An `[N, K]` weight on x's device. Its dtype need not be x's.
        bias: `[N]` in float16, bfloat16 or float32.
        epilogue: A torch function of the float32 `[M, N]` result, to run in the same kernel. It
            returns a tensor or a tuple of them, and so does the call. See docs/epilogues.md.
        operands: The epilogue's further arguments, tensors or numbers.
        out: Where to write the result, if there is one. Not for calls that need gradients.
        out_dtype: float16, bfloat16 or float32. The default is x's dtype, or w's for a quantized x.
        x_scales: What an 8-bit x is multiplied by: one number, one a token, or one per 128 of K.
            For MX and NVFP4, the scales of its blocks: see docs/formats.md.
        batch_invariant: Gives a token the same bits in any batch.
        config: Forces a GPU kernel configuration, named as `explain` prints it.
    """
    is_usual = (
        (epilogue is None and x_scales is None and config is None)
        and (out is None and out_dtype is None)
        and type(operands) is tuple
        and not operands
        and type(batch_invariant) is bool
        and not is_traced()
        and shortcut.suits(x, w, bias)
    )
    if is_usual and (y := shortcut.linear(x, w, bias, batch_invariant)) is not None:
        return y
    options = out, out_dtype, batch_invariant, config
    y = checked_linear(x, w, bias, x_scales, None, epilogue, operands, *options)
    if is_usual:
        shortcut.learn(x, w, bias, batch_invariant)
    return y


def checked_linear(
    x: Tensor,
    w: Weight,
    bias: Tensor | None,
    x_scales: XScales,
    offsets: Tensor | None,
    epilogue: Callable[..., Any] | None,
    operands: Sequence[Tensor | float],
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    batch_invariant: bool,
    config: str | None,
) -> Any:
    """With `offsets`, which are checked already, w holds experts."""
    # Each check is one cheap test on the way to the kernel; the helpers only work out what to say.
    if type(w) is not Weight:
        check_weight("w", w)
    data, layout, k = w._packed, w._cell.layout, w._cell.k
    if offsets is None and data.dim() > 1:
        raise ValueError(f"w has shape {list(w.shape)}; for experts, call grouped_linear or moe")
    direct = type(x) in PLAIN_TYPES and type(data) is Tensor
    if not direct:
        check_dense("x", x)
    if _is_any_autocast_enabled() and out is None:
        x = autocast(x)

    shape, dtype, device = x.shape, x.dtype, data.device
    if not shape or shape[-1] != k:
        check_width(x, w)
    if x.device != device:
        raise ValueError(f"x is on {x.device}; it must be on the weight's device, {device}")
    needs_grad = x.requires_grad
    if dtype in HALF_DTYPES and x_scales is None:
        x_scales = w._x_scale
    else:
        x_scales = check_unusual_x(x, w, x_scales)
        x = x.view(torch.uint8) if dtype == FP4 else x  # which torch can copy and trace
        needs_grad = needs_grad or (x_scales is not None and x_scales.requires_grad)
        direct = direct and (x_scales is None or type(x_scales) in PLAIN_TYPES)
        dtype = dtype if x.itemsize > 1 else w.dtype if w.dtype in FLOAT_DTYPES else torch.float32
    if bias is not None:
        if type(bias) not in PLAIN_TYPES:
            direct = False
            check_dense("bias", bias)
        wanted = (layout.n,) if offsets is None else (len(data), layout.n)
        if bias.shape != wanted or bias.dtype not in FLOAT_DTYPES or bias.device != device:
            check_operand("bias", bias, list(wanted), device)
        needs_grad = needs_grad or bias.requires_grad
    needs_grad = needs_grad and torch.is_grad_enabled()
    if out_dtype is None:
        out_dtype = dtype
    else:
        check_float("out_dtype", out_dtype)
    if batch_invariant is not False:
        check_flag("batch_invariant", batch_invariant)
    if config is not None:
        check_config(config, layout)
    direct = direct and (offsets is None or type(offsets) is Tensor) and not is_traced()
    if w._columns is not None:
        x = _stored_columns(x, w._columns, offsets)
    if epilogue is not None or type(operands) not in _SEQUENCES or operands:
        product = fused.Product(x, w, bias, x_scales, offsets)
        options = out, out_dtype, batch_invariant, config
        return fused.linear(product, epilogue, operands, *options, direct, needs_grad)
    if out is not None:
        _check_out(out, [*shape[:-1], layout.n], out_dtype, device, needs_grad)
        direct = direct and type(out) in PLAIN_TYPES

    rest = batch_invariant, config, x_scales, offsets
    if not direct or needs_grad:
        if out is None:
            return operators.linear(x, data, w._cell.text, bias, out_dtype, *rest)
        operators.linear_out(x, data, w._cell.text, bias, out, *rest)
        return out
    if out is not None:
        torch.autograd.graph.increment_version(out)
    return operators.run(x, data, layout, bias, out, out_dtype, *rest)


def is_traced() -> bool:
    """Whether something needs to see the call as an operator."""
    return is_dynamo_compiling() or _len_torch_dispatch_stack() > 0 or _is_tracing()


@implements(torch.nn.functional.linear)
def _functional_linear(input: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
    return linear(input, weight, bias)


def autocast(x: Tensor) -> Tensor:
    kind = x.device.type
    if kind != "meta" and x.dtype in FLOAT_DTYPES and torch.is_autocast_enabled(kind):
        return x.to(torch.get_autocast_dtype(kind))
    return x


def check_width(x: Tensor, w: Weight) -> None:
    """Leaves block-scaled codes to `check_unusual_x`."""
    k, activations = w._cell.k, w._cell.layout.scheme.activations
    if (not x.dim() or x.shape[-1] != k) and not block_scaled.holds_codes(x, activations):
        raise ValueError(f"x has shape {list(x.shape)}; for this weight it must be [..., {k}]")


def check_unusual_x(x: Tensor, w: Weight, x_scales: XScales) -> Tensor | None:
    """Returns the scales as operators take them."""
    layout = w._cell.layout
    activations = layout.scheme.activations
    if block_scaled.holds_codes(x, activations):
        return block_scaled.check_codes(x, w, x_scales)
    if activations is None or x.dtype != activations.dtype:
        takes = "" if activations is None else f", or {activations.dtype} with x_scales"
        if x.dtype not in HALF_DTYPES and isinstance(layout, TiledLayout):
            raise TypeError(
                f"x.dtype is {x.dtype}; on a GPU it must be torch.float16 or torch.bfloat16{takes}"
            )
        if x.dtype not in FLOAT_DTYPES:
            raise TypeError(
                f"x.dtype is {x.dtype}; for this weight it must be torch.float16, torch.bfloat16 "
                f"or torch.float32{takes}"
            )
        if x_scales is not None:
            raise TypeError(
                f"x_scales is given, but x.dtype is {x.dtype}; it goes with a quantized x, and a "
                "weight that was made with activations= for that type"
            )
        return w._x_scale

    x_scales = w._x_scale if x_scales is None else x_scales
    if x_scales is None:
        raise TypeError(f"x.dtype is {x.dtype}, so x_scales must say what it is multiplied by")
    x_scales = check_dense("x_scales", x_scales)
    check_operand("x_scales", x_scales, list(x_scales.shape), x.device)
    *lead, k = x.shape
    shape, m, groups = list(x_scales.shape), x.numel() // k, -(-k // ACTIVATION_GROUP)
    if all(size == 1 for size in shape):
        return x_scales.float().reshape(1, 1).expand(m, 1)
    if shape == lead or shape == [*lead, 1]:
        return x_scales.float().reshape(m, 1)
    if shape != [*lead, groups]:
        raise ValueError(
            f"x_scales has shape {shape}; it must be [], {[*lead, 1]} or {[*lead, groups]}"
        )
    if w._columns is not None:
        raise ValueError("x_scales has groups, but act-order regroups x; give one for each token")
    return x_scales.float().reshape(m, groups)


def _stored_columns(x: Tensor, columns: Tensor, offsets: Tensor | None) -> Tensor:
    """Act-order: each row of x in the order of its matrix."""
    if x.itemsize == 1 and x.dtype != torch.uint8:  # torch cannot gather 8-bit floats
        return _stored_columns(x.view(torch.uint8), columns, offsets).view(x.dtype)
    if offsets is None:
        return gather(x, columns, x.shape[-1])
    experts = experts_of_rows(offsets, x.shape[0])
    return pad(x, (0, 1)).gather(1, columns[experts.clamp(max=len(columns) - 1)].long())


def check_config(config: object, layout: Layout) -> None:
    if not isinstance(config, str):
        raise TypeError(f"config is {config!r}; it must be a string from explain, or None")
    if not isinstance(layout, TiledLayout):
        raise ValueError(
            f"config is {config!r}; it names a GPU kernel, so on a CPU it must be None"
        )


def _check_out(
    out: Tensor, shape: list[int], dtype: torch.dtype, device: torch.device, needs_grad: bool
) -> None:
    check_operand("out", out, shape, device)
    if out.dtype != dtype:
        raise TypeError(f"out.dtype is {out.dtype}; it must be {dtype}, or pass it as out_dtype")
    if not out.is_contiguous():
        for size, stride in zip(shape, out.stride(), strict=True):
            if size > 1 and stride == 0:
                raise ValueError(f"out has strides {out.stride()}; its elements must not overlap")
    if needs_grad or (out.requires_grad and torch.is_grad_enabled()):
        raise ValueError("out is given, but an argument requires grad; omit out, or use no_grad()")
