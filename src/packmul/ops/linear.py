"""`linear`: checks a call, and sends it down the shortest route that torch's state allows."""

from collections.abc import Callable, Sequence
from typing import Any, overload

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled, _is_tracing, _len_torch_dispatch_stack
from torch.compiler import is_dynamo_compiling

from packmul.formats import FLOAT_DTYPES
from packmul.layouts.base import Layout
from packmul.layouts.records import RecordLayout
from packmul.ops import fused, operators
from packmul.weight.checks import check_dense, check_flag, check_float, check_operand, check_weight
from packmul.weight.order import gather
from packmul.weight.tensor import Weight, implements

_HALF_DTYPES = (torch.float16, torch.bfloat16)
_SEQUENCES = (tuple, list)
_PLAIN = (Tensor, torch.nn.Parameter)


@overload
def linear(
    x: Tensor,
    w: Weight,
    bias: Tensor | None = None,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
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
    batch_invariant: bool = False,
    config: str | None = None,
) -> Any:
    """Computes `epilogue(x @ w.T + bias, *operands)`, accumulating in float32.

    Args:
        x: `[..., K]` with any strides, in float16 or bfloat16; on the CPU also float32.
        w: An `[N, K]` weight on x's device. Its dtype need not be x's.
        bias: `[N]` in float16, bfloat16 or float32.
        epilogue: A torch function of the float32 `[M, N]` result, to run in the same kernel. It
            returns a tensor or a tuple of them, and so does the call. See docs/epilogues.md.
        operands: The epilogue's further arguments, tensors or numbers.
        out: Where to write the result, if there is one. Not for calls that need gradients.
        out_dtype: float16, bfloat16 or float32. The default is x's dtype.
        batch_invariant: Gives a token the same bits in any batch.
        config: Forces a GPU kernel configuration, named as `explain` prints it.
    """
    # This runs for every layer of every token, so each check is one cheap test on the way to the
    # kernel, and the helpers only work out what to say.
    if type(w) is not Weight:
        check_weight("w", w)
    data, layout, k = w._packed, w._cell.layout, w._cell.k
    direct = type(x) in _PLAIN and type(data) is Tensor
    if not direct:
        check_dense("x", x)
    if _is_any_autocast_enabled() and out is None:
        x = autocast(x)

    shape, dtype, device = x.shape, x.dtype, data.device
    if not shape or shape[-1] != k:
        raise ValueError(f"x has shape {list(shape)}; for this weight it must be [..., {k}]")
    if dtype not in _HALF_DTYPES:
        _check_wider_dtype(dtype, layout)
    if x.device != device:
        raise ValueError(f"x is on {x.device}; it must be on the weight's device, {device}")
    needs_grad = x.requires_grad
    if bias is not None:
        if type(bias) not in _PLAIN:
            direct = False
            check_dense("bias", bias)
        if bias.shape != (layout.n,) or bias.dtype not in FLOAT_DTYPES or bias.device != device:
            check_operand("bias", bias, [layout.n], device)
        needs_grad = needs_grad or bias.requires_grad
    needs_grad = needs_grad and torch.is_grad_enabled()
    if out_dtype is None:
        out_dtype = dtype
    else:
        check_float("out_dtype", out_dtype)
    if batch_invariant is not False:
        check_flag("batch_invariant", batch_invariant)
    if config is not None:
        _check_config(config, layout)
    direct = direct and not (is_dynamo_compiling() or _len_torch_dispatch_stack() or _is_tracing())
    if w._columns is not None:
        x = gather(x, w._columns, k)
    if epilogue is not None or type(operands) not in _SEQUENCES or operands:
        options = out_dtype, batch_invariant, config
        return fused.linear(x, w, bias, epilogue, operands, out, *options, direct, needs_grad)
    if out is not None:
        _check_out(out, [*shape[:-1], layout.n], out_dtype, device, needs_grad)
        direct = direct and type(out) in _PLAIN

    if not direct or needs_grad:
        text = w._cell.text
        if out is None:
            y: Tensor = operators.linear(x, data, text, bias, out_dtype, batch_invariant, config)
            return y
        operators.linear_out(x, data, text, bias, out, batch_invariant, config)
        return out
    if out is not None:
        torch.autograd.graph.increment_version(out)
    return operators.run(x, data, layout, bias, out, out_dtype, batch_invariant, config)


@implements(torch.nn.functional.linear)
def _functional_linear(input: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
    return linear(input, weight, bias)


def autocast(x: Tensor) -> Tensor:
    kind = x.device.type
    if kind != "meta" and x.dtype in FLOAT_DTYPES and torch.is_autocast_enabled(kind):
        return x.to(torch.get_autocast_dtype(kind))
    return x


def _check_wider_dtype(dtype: torch.dtype, layout: Layout) -> None:
    if isinstance(layout, RecordLayout):
        raise TypeError(f"x.dtype is {dtype}; on a GPU it must be torch.float16 or torch.bfloat16")
    check_float("x.dtype", dtype)


def _check_config(config: object, layout: Layout) -> None:
    if not isinstance(config, str):
        raise TypeError(f"config is {config!r}; it must be a string from explain, or None")
    if not isinstance(layout, RecordLayout):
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
