"""`linear` as torch operators, for autograd, `torch.compile` and other tracers.

An operator takes checked arguments: the packed buffer, and the text of its layout. Plain eager
calls bypass the operators, because the dispatcher alone costs more than a small matmul. Those that
need gradients on a GPU do so through eager.py.

`x_scales` is `[M, groups]` for an 8-bit x, and otherwise a weight's static scale, if it has one.
An x that is block-scaled already comes with its `x_scales` as in `BlockScaled`. With `offsets`, the
buffer and the bias have a row for each expert.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from packmul.epilogues.graph import parse
from packmul.formats import ACTIVATION_GROUP
from packmul.formats.activations import widen_rows
from packmul.kernels.epilogue.binding import output_form
from packmul.layouts.text import layout_from_text
from packmul.layouts.tiles import TiledLayout
from packmul.ops import cpu, gradients
from packmul.ops.matmul import LinearCall, check_tokens
from packmul.ops.offsets import experts_of_rows
from packmul.ops.prepared import is_direct, run


def run_linear(
    x: Tensor,
    data: Tensor,
    layout: str,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    batch_invariant: bool,
    config: str | None,
    x_scales: Tensor | None = None,
    offsets: Tensor | None = None,
) -> Tensor:
    if type(parsed := layout_from_text(layout)) is TiledLayout:
        call = LinearCall(layout, None, out_dtype, batch_invariant, config)
        y: Tensor = run(call, (x, data, bias, x_scales, offsets))
        return y
    check_tokens(x.shape, math.prod(x.shape[:-1]))
    # Autograd forbids writing to an operator's result if that is a view.
    return cpu.linear(x, data, parsed, bias, out_dtype, batch_invariant, x_scales, offsets).detach()


linear = torch.library.custom_op("packmul::linear", run_linear, mutates_args=())


@torch.library.custom_op("packmul::linear_out", mutates_args=("out",))
def linear_out(
    x: Tensor,
    data: Tensor,
    layout: str,
    bias: Tensor | None,
    out: Tensor,
    batch_invariant: bool,
    config: str | None,
    x_scales: Tensor | None = None,
    offsets: Tensor | None = None,
) -> None:
    options, inputs = (out.dtype, batch_invariant, config), (x, data, bias, x_scales, offsets)
    if type(layout_from_text(layout)) is TiledLayout:
        run(LinearCall(layout, None, *options), inputs, out)
    else:  # only at the end, as `out` may overlap an input
        out.copy_(run_linear(x, data, layout, bias, *options, x_scales, offsets))


@torch.library.custom_op("packmul::fused_linear", mutates_args=())
def fused_linear(
    x: Tensor,
    data: Tensor,
    layout: str,
    bias: Tensor | None,
    graph: str,
    operands: Sequence[Tensor],
    out_dtype: torch.dtype,
    batch_invariant: bool,
    config: str | None,
    x_scales: Tensor | None = None,
    offsets: Tensor | None = None,
) -> list[Tensor]:
    """Takes an `[M, K]` x on a GPU, and the graph's whole text, so any process can run it."""
    inputs = x, data, bias, x_scales, offsets, *operands
    results = run(LinearCall(layout, graph, out_dtype, batch_invariant, config), inputs)
    return [results] if isinstance(results, Tensor) else list(results)


@torch.library.custom_op("packmul::input_gradient", mutates_args=())
def input_gradient(
    dy: Tensor, data: Tensor, layout: str, dtype: torch.dtype, offsets: Tensor | None = None
) -> Tensor:
    """Computes `dy @ W`."""
    return gradients.of_input(dy, data, layout, dtype, offsets)


@torch.library.custom_op("packmul::bias_gradient", mutates_args=())
def bias_gradient(dy: Tensor, offsets: Tensor) -> Tensor:
    return gradients.of_biases(dy, offsets)


@linear.register_fake
def _(
    x: Tensor, data: Tensor, layout: str, bias: Tensor | None, out_dtype: torch.dtype, *_: object
) -> Tensor:
    return x.new_empty(*x.shape[:-1], layout_from_text(layout).n, dtype=out_dtype)


@fused_linear.register_fake
def _(
    x: Tensor,
    data: Tensor,
    layout: str,
    bias: Tensor | None,
    graph: str,
    operands: Sequence[Tensor],
    out_dtype: torch.dtype,
    *_: object,
) -> list[Tensor]:
    forms = (output_form(y, x.shape[0], out_dtype) for y in parse(graph).outputs)
    return [x.new_empty_strided(shape, strides, dtype=dtype) for shape, strides, dtype in forms]


@input_gradient.register_fake
def _(dy: Tensor, data: Tensor, layout: str, dtype: torch.dtype, *_: object) -> Tensor:
    return dy.new_empty(*dy.shape[:-1], layout_from_text(layout).k, dtype=dtype)


@bias_gradient.register_fake
def _(dy: Tensor, offsets: Tensor) -> Tensor:
    return dy.new_empty(offsets.shape[0], dy.shape[1], dtype=torch.float32)


def save_matmul(ctx: Any, inputs: tuple[Any, ...], *more: Tensor) -> None:
    """Takes the arguments of `linear`. `more` come first among the saved tensors."""
    x, data, ctx.layout, bias, *_, x_scales, offsets = inputs
    ctx.save_for_backward(*more, data, offsets, *((x, x_scales) if x.itemsize == 1 else ()))
    ctx.x_dtype, ctx.bias_dtype = x.dtype, None if bias is None else bias.dtype


def matmul_gradients(
    ctx: Any, saved: Sequence[Any], dy: Tensor, units: Tensor | None = None
) -> tuple[Tensor | None, ...]:
    """Returns one for each argument of `linear`. Rounding x counts as the identity.

    For a float16 x, each row of `dy` may count in `units`.
    """
    data, offsets, *quantized = saved
    wanted = (*ctx.needs_input_grad, False)  # torch drops trailing defaults
    dx = dbias = dscales = None
    is_plain = not torch.is_grad_enabled() and is_direct((dy, data, offsets))
    multiply: Callable[..., Tensor] = gradients.of_input if is_plain else input_gradient
    if quantized and (wanted[0] or wanted[7]):
        dx, dscales = _split(multiply(dy, data, ctx.layout, torch.float32, offsets), *quantized)
    elif wanted[0]:
        dx = multiply(dy, data, ctx.layout, ctx.x_dtype, offsets)
        dx = dx if units is None else dx.mul_(units)
    if wanted[3] and units is not None:
        dy = dy * units
    if wanted[3] and offsets is not None:
        dbias = bias_gradient(dy, offsets).to(ctx.bias_dtype)
    elif wanted[3]:
        dbias = dy.reshape(-1, dy.shape[-1]).sum(0, dtype=torch.float32).to(ctx.bias_dtype)
    return dx, None, None, dbias, None, None, None, dscales, None


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    save_matmul(ctx, inputs)


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    return matmul_gradients(ctx, ctx.saved_tensors, dy)


def _split(gradient: Tensor, codes: Tensor, scales: Tensor) -> tuple[Tensor | None, Tensor]:
    """Splits the gradient of `codes * scales` into those of the two."""
    rows = gradient.view(-1, codes.shape[-1])
    products = rows * codes.reshape(rows.shape).float()
    if scales.shape[1] > 1:
        products = pad(products, (0, -rows.shape[1] % ACTIVATION_GROUP))
    dscales = products.unflatten(1, (scales.shape[1], -1)).sum(2)
    if not codes.is_floating_point():
        return None, dscales
    return widen_rows(rows, scales, codes.dtype).view(codes.shape), dscales


def _save_weight(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    dy, data, ctx.layout, _, offsets = inputs
    ctx.save_for_backward(data, offsets)
    ctx.dy_dtype = dy.dtype


def _input_double_backward(ctx: Any, ddx: Tensor) -> tuple[Tensor | None, ...]:
    """The transpose of the transpose is the matmul itself, unless that rounds its input."""
    if (activations := layout_from_text(ctx.layout).scheme.activations) is not None:
        raise NotImplementedError(
            f"the weight has {activations.name} activations; "
            "second derivatives need one that was made with activations=None"
        )
    data, offsets = ctx.saved_tensors
    ddy = linear(ddx, data, ctx.layout, None, ctx.dy_dtype, False, None, None, offsets)
    return ddy, None, None, None, None


def _save_offsets(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    dy, offsets = inputs
    ctx.save_for_backward(offsets)
    ctx.rows, ctx.dy_dtype = dy.shape[0], dy.dtype


def _bias_double_backward(ctx: Any, ddbias: Tensor) -> tuple[Tensor, None]:
    (offsets,) = ctx.saved_tensors
    return pad(ddbias.to(ctx.dy_dtype), (0, 0, 0, 1))[experts_of_rows(offsets, ctx.rows)], None


linear.register_autograd(_backward, setup_context=_save)
input_gradient.register_autograd(_input_double_backward, setup_context=_save_weight)
bias_gradient.register_autograd(_bias_double_backward, setup_context=_save_offsets)
