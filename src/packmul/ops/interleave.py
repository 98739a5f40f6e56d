"""`interleave`: joins a gate's and an up projection's rows, so that an epilogue can pair them."""

from collections.abc import Iterator
from typing import TypeVar, cast

import torch
from torch import Tensor

from packmul.formats import Quantized
from packmul.weight.checks import check_dense, check_same_x_scale, check_shape
from packmul.weight.create import assemble
from packmul.weight.order import same_order
from packmul.weight.streams import Resident
from packmul.weight.tensor import Weight

Rows = TypeVar("Rows", bound=Tensor)


def interleave(gate: Rows, up: Rows, *, dim: int | None = None) -> Rows:
    """Alternates the rows of two weights, two dense matrices or two biases, starting with `gate`.

    The result is a copy with twice as many rows. `acc[..., 0::2]` in an epilogue is then what
    `gate` gives, and `acc[..., 1::2]` what `up` gives. Weights keep every value exactly.

    Args:
        gate: `[N]`, `[N, K]` or `[E, N, K]`; or with `dim=-1`, the `[E, N]` biases of experts.
        up: The same in shape, dtype, device and, for a weight, format.
        dim: The dimension of a dense tensor that holds its N channels. The default is that of a
            weight's rows, -2, or the only one.
    """
    if isinstance(gate, Weight) and isinstance(up, Weight):
        if dim not in (None, -2, gate.dim() - 2):
            raise IndexError(f"dim is {dim!r}; a weight's rows are along -2")
        return cast(Rows, _interleave_weights(gate, up))
    if isinstance(gate, Weight) or isinstance(up, Weight):
        raise TypeError("only one of gate and up is a Weight; both must be, or neither")
    kinds = [
        f"{list(tensor.shape)} in {tensor.dtype} on {tensor.device}"
        for tensor in (check_dense("gate", gate), check_dense("up", up))
    ]
    if kinds[0] != kinds[1] or gate.ndim not in (1, 2, 3):
        raise ValueError(
            f"gate is {kinds[0]} and up is {kinds[1]}; they must be alike, with 1 to 3 dimensions"
        )
    if dim is None:
        dim = max(gate.ndim - 2, 0)
    elif type(dim) is not int or not -gate.ndim <= dim < gate.ndim:
        raise IndexError(f"dim is {dim!r}; it must be from {-gate.ndim} to {gate.ndim - 1}")
    return cast(Rows, _alternate(gate, up, dim % gate.ndim))


def _interleave_weights(gate: Weight, up: Weight) -> Weight:
    kinds = {(w._layout.scheme, w.shape, w.dtype, w.device) for w in (gate, up)}
    if len(kinds) > 1:
        raise ValueError(f"gate is {gate!r} and up is {up!r}; they must be alike")
    if not same_order(gate._order, up._order):
        raise ValueError("gate and up group their columns differently; they need the same g_idx")
    check_same_x_scale("gate and up", gate, up)
    n = 2 * gate._layout.n
    check_shape("the result", (*gate._lead, n, gate.shape[-1]))

    def blocks(a: Resident, b: Resident) -> Iterator[Quantized]:
        for rows in a.ranges():
            pairs = zip(a.read(rows), b.read(rows), strict=True)
            yield Quantized._make(
                None if p is None or q is None else _alternate(p, q, 0) for p, q in pairs
            )

    matrices = [*map(blocks, gate._matrices(), up._matrices())]
    return assemble(gate._source()._replace(n=n, matrices=matrices), gate.dtype, gate.device)


def _alternate(a: Tensor, b: Tensor, dim: int) -> Tensor:
    return torch.stack((a, b), dim + 1).flatten(dim, dim + 1)
