"""`linear` as torch operators, for autograd, `torch.compile` and other tracers.

An operator takes the packed buffer and the text of its layout. Plain eager calls go straight to
`run`, because the dispatcher alone costs more than a small matmul.

`x_scales` is `[M, groups]` for an 8-bit x, and otherwise a weight's static scale, if it has one.
An x that is block-scaled already comes with its `x_scales` as in `BlockScaled`. With `offsets`, the
buffer and the bias have a row for each expert.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from packmul.epilogues.graph import parse
from packmul.formats import ACTIVATION_GROUP
from packmul.formats.activations import widen_rows
from packmul.layouts.base import Layout
from packmul.layouts.text import layout_from_text
from packmul.layouts.tiles import TiledLayout
from packmul.ops import bindings, cpu, gpu, gradients
from packmul.ops.inputs import Inputs
from packmul.ops.offsets import experts_of_rows
from packmul.ops.routing import by_offsets
from packmul.weight.checks import MAX_DIMENSION


def run(
    x: Tensor,
    data: Tensor,
    layout: Layout,
    bias: Tensor | None,
    out: Tensor | None,
    out_dtype: torch.dtype,
    batch_invariant: bool,
    config: str | None,
    x_scales: Tensor | None = None,
    offsets: Tensor | None = None,
) -> Tensor:
    # Checked here, on real sizes, so that a compiled graph needs no guard on its token count.
    if x.numel() > MAX_DIMENSION * layout.k:
        raise ValueError(f"x has shape {list(x.shape)}; it may hold at most {MAX_DIMENSION} tokens")
    if type(layout) is not TiledLayout:
        y = cpu.linear(x, data, layout, bias, out_dtype, batch_invariant, x_scales, offsets)
        return y if out is None else out.copy_(y)  # only now, as `out` may overlap an input
    n = layout.n
    y = torch.empty(*x.shape[:-1], n, dtype=out_dtype, device=data.device) if out is None else out
    if x.numel() == 0:
        return y
    inputs = Inputs(x, data, layout, bias, x_scales, by_offsets(offsets, x))
    if out is None:
        return gpu.multiply(inputs, y, n, batch_invariant, config)
    return gpu.linear(inputs, out, batch_invariant, config)


@torch.library.custom_op("packmul::linear", mutates_args=())
def linear(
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
    rest = batch_invariant, config, x_scales, offsets
    # Autograd forbids writing to an operator's result if that is a view.
    return run(x, data, layout_from_text(layout), bias, None, out_dtype, *rest).detach()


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
    rest = batch_invariant, config, x_scales, offsets
    run(x, data, layout_from_text(layout), bias, out, out.dtype, *rest)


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
    """For an `[M, K]` x on a GPU. It takes the graph's whole text, so any process can run it."""
    parsed, m = layout_from_text(layout), len(x)
    assert isinstance(parsed, TiledLayout)
    if m == 0:
        results: list[Tensor] = _fused_results(x, data, layout, bias, graph, operands, out_dtype)
        if any(y.numel() for y in results):
            raise ValueError("x has no tokens, and the compiled epilogue reduces over them")
        return results
    inputs = Inputs(x, data, parsed, bias, x_scales, by_offsets(offsets, x))
    binding = bindings.of_text(graph, parsed.n, m, operands, out_dtype)
    return binding.run(inputs, operands, None, batch_invariant, config)


@torch.library.custom_op("packmul::input_gradient", mutates_args=())
def input_gradient(
    dy: Tensor, data: Tensor, layout: str, dtype: torch.dtype, offsets: Tensor | None = None
) -> Tensor:
    """`dy @ W`."""
    parsed = layout_from_text(layout)
    dx = gradients.of_input(dy.reshape(-1, parsed.n), data, parsed, dtype, offsets)
    return dx.view(*dy.shape[:-1], parsed.k)


@torch.library.custom_op("packmul::bias_gradient", mutates_args=())
def bias_gradient(dy: Tensor, offsets: Tensor) -> Tensor:
    return gradients.of_biases(dy, offsets)


@linear.register_fake
def _(
    x: Tensor, data: Tensor, layout: str, bias: Tensor | None, out_dtype: torch.dtype, *_: object
) -> Tensor:
    return x.new_empty(*x.shape[:-1], layout_from_text(layout).n, dtype=out_dtype)


@linear_out.register_fake
def _(*_: object) -> None:
    return None


@fused_linear.register_fake
def _fused_results(
    x: Tensor,
    data: Tensor,
    layout: str,
    bias: Tensor | None,
    graph: str,
    operands: Sequence[Tensor],
    out_dtype: torch.dtype,
    *_: object,
) -> list[Tensor]:
    buffers = (bindings.output_buffer(y, x.shape[0], out_dtype) for y in parse(graph).outputs)
    return [x.new_empty_strided(shape, strides, dtype=dtype) for shape, strides, dtype in buffers]


@input_gradient.register_fake
def _(dy: Tensor, data: Tensor, layout: str, dtype: torch.dtype, *_: object) -> Tensor:
    return dy.new_empty(*dy.shape[:-1], layout_from_text(layout).k, dtype=dtype)


@bias_gradient.register_fake
def _(dy: Tensor, offsets: Tensor) -> Tensor:
    return dy.new_empty(offsets.shape[0], dy.shape[1], dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, data, ctx.layout, bias, *_, x_scales, offsets = inputs
    ctx.save_for_backward(data, offsets, *((x, x_scales) if x.itemsize == 1 else ()))
    ctx.x_dtype, ctx.bias_dtype = x.dtype, None if bias is None else bias.dtype


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    """Rounding x counts as the identity."""
    data, offsets, *quantized = ctx.saved_tensors
    wanted = (*ctx.needs_input_grad, False)  # torch drops trailing defaults
    dx = dbias = dscales = None
    if quantized and (wanted[0] or wanted[7]):
        dx, dscales = _split(
            input_gradient(dy, data, ctx.layout, torch.float32, offsets), *quantized
        )
    elif wanted[0]:
        dx = input_gradient(dy, data, ctx.layout, ctx.x_dtype, offsets)
    if wanted[3] and offsets is not None:
        dbias = bias_gradient(dy, offsets).to(ctx.bias_dtype)
    elif wanted[3]:
        dbias = dy.reshape(-1, dy.shape[-1]).sum(0, dtype=torch.float32).to(ctx.bias_dtype)
    return dx, None, None, dbias, None, None, None, dscales, None


def _split(gradient: Tensor, codes: Tensor, scales: Tensor) -> tuple[Tensor | None, Tensor]:
    """That of `codes * scales`, into those of the two."""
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
    """The transpose of the transpose, which is the matmul itself unless that rounds its input."""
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
