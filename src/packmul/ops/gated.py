"""A matmul with a built-in gate as torch operators, for calls on a GPU that need gradients.

The matmul's kernel stores its sums beside the gate's result. In the backward pass, one small kernel
makes the gradient of those sums, and the rest is as for a plain matmul.
"""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from packmul import planner
from packmul.epilogues.gates import named, with_sums
from packmul.epilogues.graph import Graph, parse
from packmul.epilogues.matching import find_graph
from packmul.formats import dtype_name
from packmul.kernels.epilogue.binding import Binding
from packmul.kernels.epilogue.gate_gradient import differentiate
from packmul.kernels.launch import Buffer, Recipe
from packmul.layouts.text import layout_from_text
from packmul.ops.gradients import gradient_type
from packmul.ops.matmul import LinearCall
from packmul.ops.operators import matmul_gradients, save_matmul
from packmul.ops.prepared import Choose, is_direct, run


class Precision(NamedTuple):
    """Holds the dtypes of the sums that are kept, and of their gradient."""

    sums: torch.dtype
    gradient: torch.dtype

    @staticmethod
    def of(x: torch.dtype, layout: str, out_dtype: torch.dtype) -> "Precision":
        if out_dtype == torch.float32:
            return Precision(torch.float32, torch.float32)
        # A sum may lie beyond float16 although the result does not, and bfloat16 is too coarse.
        if gradient_type(layout_from_text(layout), x) == torch.float16:
            return Precision(torch.float32, torch.float16)
        return Precision(torch.bfloat16, torch.bfloat16)


@functools.lru_cache(maxsize=256)
def graphs_of(
    gate: str, x: torch.dtype, layout: str, out_dtype: torch.dtype
) -> tuple[Graph, Graph]:
    """Returns the gate's graph for inference, and the one that also stores the sums."""
    alone = find_graph(named(gate), layout_from_text(layout).n, (), ())
    assert isinstance(alone, Graph)  # the caller has traced it
    return alone, with_sums(alone, gate, dtype_name(Precision.of(x, layout, out_dtype).sums))


def keeping_sums(call: LinearCall, gate: str, x: torch.dtype) -> "GatedCall":
    """Gives the call this gate, with which it returns the result and the sums."""
    alone, both = graphs_of(gate, x, call.layout, call.out_dtype)
    return GatedCall(call._replace(graph=both.text), alone.text)


@torch.library.custom_op("packmul::gated_linear", mutates_args=())
def gated_linear(
    x: Tensor,
    data: Tensor,
    layout: str,
    bias: Tensor | None,
    out_dtype: torch.dtype,
    batch_invariant: bool,
    config: str | None,
    x_scales: Tensor | None,
    offsets: Tensor | None,
    gate: str,
) -> tuple[Tensor, Tensor]:
    """Takes the arguments of `linear`, and then the gate. Returns the result and the sums."""
    call = keeping_sums(LinearCall(layout, None, out_dtype, batch_invariant, config), gate, x.dtype)
    y, sums = run(call, (x, data, bias, x_scales, offsets))
    return y, sums


def _run_gradient(dy: Tensor, sums: Tensor, gate: str, dtype: torch.dtype) -> list[Tensor]:
    """Returns the gradient of the sums and, if that is float16, the unit of each of its rows."""
    return [*run(GateGradientCall(gate, dtype), (dy, sums))]


gate_gradient = torch.library.custom_op("packmul::gate_gradient", _run_gradient, mutates_args=())


class GatedCall(NamedTuple):
    """Takes the configuration that inference would, tuned or not, and so gives the same bits."""

    matmul: LinearCall
    inference: str  # the graph without the sums

    def record(self, recipe: Recipe, choose: Choose, x: Buffer, *others: Any) -> None:
        n, unused = layout_from_text(self.matmul.layout).n, Recipe(recipe.hardware, 0)
        alone = Binding(
            parse(self.inference), (x.rows,), n, (), self.matmul.out_dtype, unused.output
        )

        def as_in_inference(request: planner.Request, config: str | None) -> planner.Candidate:
            types = request.types._replace(epilogue=alone.epilogue)
            return choose(request, str(choose(request._replace(types=types), config).config))

        self.matmul.record(recipe, as_in_inference, x, *others)


class GateGradientCall(NamedTuple):
    gate: str
    dtype: torch.dtype

    def record(self, recipe: Recipe, _: Choose, dy: Buffer, sums: Buffer) -> None:
        dsums, units, recipe.returns_tuple = recipe.output(sums.shape, self.dtype), None, True
        if self.dtype == torch.float16:
            units = recipe.output((*sums.shape[:-1], 1), torch.float32)
        if sums.rows:
            dy, sums = recipe.contiguous(dy), recipe.contiguous(sums)
            differentiate(recipe, self.gate, dy, sums, dsums, units)


@gated_linear.register_fake
def _(
    x: Tensor, data: Tensor, layout: str, bias: Tensor | None, out_dtype: torch.dtype, *_: object
) -> tuple[Tensor, Tensor]:
    lead, n = x.shape[:-1], layout_from_text(layout).n
    kept = Precision.of(x.dtype, layout, out_dtype)
    return x.new_empty(*lead, n // 2, dtype=out_dtype), x.new_empty(*lead, n, dtype=kept.sums)


@gate_gradient.register_fake
def _(dy: Tensor, sums: Tensor, gate: str, dtype: torch.dtype) -> list[Tensor]:
    dsums = sums.new_empty(sums.shape, dtype=dtype)
    if dtype != torch.float16:
        return [dsums]
    return [dsums, sums.new_empty(*sums.shape[:-1], 1, dtype=torch.float32)]


def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    (*matmul, ctx.gate), (y, sums) = inputs, output
    save_matmul(ctx, tuple(matmul), sums)
    ctx.gradient_dtype = Precision.of(ctx.x_dtype, ctx.layout, y.dtype).gradient
    ctx.set_materialize_grads(False)


def backward(ctx: Any, dy: Tensor | None, dsums: Tensor | None) -> tuple[Tensor | None, ...]:
    """Only a second derivative gives the sums a gradient of their own, or records this pass."""
    (sums, *saved), units = ctx.saved_tensors, []
    if dy is not None and (dsums is not None or torch.is_grad_enabled()):
        through_gate = _in_torch(dy, sums, ctx.gate)
        dsums = through_gate if dsums is None else through_gate + dsums
    elif dy is not None:
        step: Any = _run_gradient if is_direct((dy, sums)) else gate_gradient
        dsums, *units = step(dy, sums, ctx.gate, ctx.gradient_dtype)
    if dsums is None:
        return (None,) * len(ctx.needs_input_grad)
    return *matmul_gradients(ctx, saved, dsums, *units), None


def _in_torch(dy: Tensor, sums: Tensor, gate: str) -> Tensor:
    """Returns the float32 gradient of the sums, which autograd can differentiate again."""
    records = torch.is_grad_enabled()
    with torch.enable_grad():
        acc = sums.float()
        return torch.autograd.grad(named(gate)(acc), acc, dy.float(), create_graph=records)[0]


gated_linear.register_autograd(backward, setup_context=save)
