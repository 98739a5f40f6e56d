"""`interleave`: joins a gate's and an up projection's rows, so that an epilogue can pair them."""

from collections.abc import Iterator
from typing import TypeVar, cast

import torch
from torch import Tensor

from packmul.formats import Quantized
from packmul.layouts.base import row_ranges
from packmul.weight.checks import check_dense, check_matrix
from packmul.weight.create import assemble
from packmul.weight.order import same_order
from packmul.weight.tensor import Weight

Rows = TypeVar("Rows", bound=Tensor)


def interleave(gate: Rows, up: Rows) -> Rows:
    """Alternates the rows of two weights, two dense matrices or two biases, starting with `gate`.

    The result is a copy with twice as many rows. `acc[..., 0::2]` in an epilogue is then what
    `gate` gives, and `acc[..., 1::2]` what `up` gives. Weights keep every value exactly.
    """
    if isinstance(gate, Weight) and isinstance(up, Weight):
        return cast(Rows, _interleave_weights(gate, up))
    if isinstance(gate, Weight) or isinstance(up, Weight):
        raise TypeError("only one of gate and up is a Weight; both must be, or neither")
    kinds = [
        f"{list(tensor.shape)} in {tensor.dtype} on {tensor.device}"
        for tensor in (check_dense("gate", gate), check_dense("up", up))
    ]
    if kinds[0] != kinds[1] or gate.ndim not in (1, 2):
        raise ValueError(
            f"gate is {kinds[0]} and up is {kinds[1]}; they must be alike, and [N] or [N, K]"
        )
    return cast(Rows, _alternate(gate, up))


def _interleave_weights(gate: Weight, up: Weight) -> Weight:
    kinds = {(w._layout.scheme, w.shape, w.dtype, w.device) for w in (gate, up)}
    if len(kinds) > 1:
        raise ValueError(f"gate is {gate!r} and up is {up!r}; they must be alike")
    if not same_order(gate._order, up._order):
        raise ValueError("gate and up group their columns differently; they need the same g_idx")
    n, k = len(gate), gate._layout.k
    check_matrix("the result", (2 * n, k))

    def blocks() -> Iterator[Quantized]:
        for rows in row_ranges(n, k, gate.device):
            a, b = (w._layout.read(w._packed, rows.start, rows.stop) for w in (gate, up))
            pairs = zip(a, b, strict=True)
            yield Quantized._make(
                None if p is None or q is None else _alternate(p, q) for p, q in pairs
            )

    return assemble(gate._layout.scheme, 2 * n, k, blocks(), gate.dtype, gate.device, gate._order)


def _alternate(a: Tensor, b: Tensor) -> Tensor:
    return torch.stack((a, b), 1).flatten(0, 1)
