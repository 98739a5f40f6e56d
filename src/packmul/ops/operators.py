"""`linear` as torch operators, for autograd, `torch.compile` and other tracers.

An operator takes the packed buffer and the text of its layout. Plain eager calls go straight to
`run`, because the dispatcher alone costs more than a small matmul.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from packmul.epilogues.graph import parse
from packmul.epilogues.matching import Reading
from packmul.formats import decode
from packmul.layouts.base import Layout
from packmul.layouts.records import RecordLayout
from packmul.layouts.text import layout_from_text
from packmul.ops import bindings, cpu, gpu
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
) -> Tensor:
    # Checked here, on real sizes, so that a compiled graph needs no guard on its token count.
    if x.numel() > MAX_DIMENSION * layout.k:
        raise ValueError(f"x has shape {list(x.shape)}; it may hold at most {MAX_DIMENSION} tokens")
    if type(layout) is RecordLayout:
        return gpu.linear(x, data, layout, bias, out, out_dtype, batch_invariant, config)
    return cpu.linear(x, data, layout, bias, out, out_dtype, batch_invariant)


@torch.library.custom_op("packmul::linear", mutates_args=())
def linear(
    x: Tensor,
    data: Tensor,
    layout: str,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    batch_invariant: bool,
    config: str | None,
) -> Tensor:
    return run(x, data, layout_from_text(layout), bias, None, out_dtype, batch_invariant, config)


@torch.library.custom_op("packmul::linear_out", mutates_args=("out",))
def linear_out(
    x: Tensor,
    data: Tensor,
    layout: str,
    bias: Tensor | None,
    out: Tensor,
    batch_invariant: bool,
    config: str | None,
) -> None:
    run(x, data, layout_from_text(layout), bias, out, out.dtype, batch_invariant, config)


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
) -> list[Tensor]:
    """For an `[M, K]` x on a GPU. It takes the graph's whole text, so any process can run it."""
    parsed, m = layout_from_text(layout), len(x)
    assert isinstance(parsed, RecordLayout)
    if m == 0:
        results: list[Tensor] = _fused_results(x, data, layout, bias, graph, operands, out_dtype)
        if any(y.numel() for y in results):
            raise ValueError("x has no tokens, and the compiled epilogue reduces over them")
        return results
    key = graph, parsed.n, m, out_dtype, *map(bindings.operand_key, operands)
    if (binding := bindings.find(key)) is None:
        readings = [Reading()] * len(operands)
        binding = bindings.Binding(parse(graph), parsed.n, (m,), operands, readings, out_dtype)
        bindings.keep(key, binding)
    return binding.run(x, data, parsed, bias, operands, None, batch_invariant, config)


@torch.library.custom_op("packmul::input_gradient", mutates_args=())
def input_gradient(dy: Tensor, data: Tensor, layout: str, dtype: torch.dtype) -> Tensor:
    """`dy @ W`, decoding a block of rows at a time."""
    parsed = layout_from_text(layout)
    working = cpu.working_dtype(parsed)
    tokens = dy.reshape(-1, parsed.n)
    dx = dy.new_zeros(len(tokens), parsed.k, dtype=working)
    for rows, block in parsed.blocks_of(data):
        dx.addmm_(tokens[:, rows].to(working), decode(parsed.scheme, block, working))
    return dx.to(dtype).view(*dy.shape[:-1], parsed.k)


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
def _(dy: Tensor, data: Tensor, layout: str, dtype: torch.dtype) -> Tensor:
    return dy.new_empty(*dy.shape[:-1], layout_from_text(layout).k, dtype=dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, data, ctx.layout, bias, *_ = inputs
    ctx.save_for_backward(data)
    ctx.x_dtype, ctx.bias_dtype = x.dtype, None if bias is None else bias.dtype


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    dx = dbias = None
    if ctx.needs_input_grad[0]:
        dx = input_gradient(dy, ctx.saved_tensors[0], ctx.layout, ctx.x_dtype)
    if ctx.needs_input_grad[3]:
        dbias = dy.reshape(-1, dy.shape[-1]).sum(0, dtype=torch.float32).to(ctx.bias_dtype)
    return dx, None, None, dbias, None, None, None


linear.register_autograd(_backward, setup_context=_save)
