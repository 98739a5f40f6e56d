"""Runs one step of a prepared call by itself."""

from typing import NamedTuple

from torch import Tensor

from packmul.kernels.quantize.activations import matmul_input
from packmul.layouts.tiles import TiledLayout
from packmul.ops import prepared


class _Quantize(NamedTuple):
    layout: TiledLayout

    def record(self, recipe, choose, x, _, static):
        for result in matmul_input(recipe, self.layout, x, static):
            if result is not None:
                recipe.in_torch(Tensor.copy_, recipe.output(result.shape, result.dtype), result)
        recipe.returns_tuple = True


def quantized_input(layout, x, static):
    """Returns the codes and the scales, or None, that a matmul of this layout would read."""
    static = static if static is None else static.to(x.device)
    codes, scales, *_ = *prepared.run(_Quantize(layout), (x, x, static)), None
    return codes, scales
