"""Lets autograd record a prepared matmul without the dispatcher, which costs more than a small one.

The formulas are those of the operators, so both ways give the same gradients.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from packmul.ops import gated, operators
from packmul.ops.matmul import LinearCall
from packmul.ops.prepared import Inputs, Runnable, find


class Differentiable(NamedTuple):
    """Runs as its prepared call does. It too holds no tensor, so `recall` can keep it."""

    prepared: Runnable
    call: LinearCall
    gate: str | None

    def run(self, inputs: Inputs, out: None = None) -> Tensor:
        (x, data, bias, x_scales, offsets), (layout, _, *options) = inputs, self.call
        y = _apply(x, data, layout, bias, *options, x_scales, offsets, self)
        result: Tensor = y if self.gate is None else y[0]
        return result


def differentiable(call: LinearCall, gate: str | None, inputs: Inputs) -> Differentiable:
    """Prepares a call whose epilogue is none, or the built-in gate of this name."""
    kept = call if gate is None else gated.keeping_sums(call, gate, inputs[0].dtype)
    return Differentiable(find(kept, inputs), call, gate)


class PackmulLinear(torch.autograd.Function):
    """Takes the arguments of `linear`, and a `Differentiable` where `gated_linear` has its gate."""

    @staticmethod
    def forward(ctx: Any, *given: Any) -> Any:
        x, data, _, bias, *_, x_scales, offsets, (prepared, _, gate) = given
        output, ctx.is_gated = prepared.run((x, data, bias, x_scales, offsets)), gate is not None
        if ctx.is_gated:
            gated.save(ctx, (*given[:-1], gate), output)
        else:
            operators.save_matmul(ctx, given[:-1])
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        if ctx.is_gated:
            return gated.backward(ctx, *gradients)
        return *operators.matmul_gradients(ctx, ctx.saved_tensors, *gradients), None


_apply: Any = PackmulLinear.apply
