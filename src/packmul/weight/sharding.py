"""`shard`: one rank's part of a weight or a dense tensor, and where the parts meet."""

from collections.abc import Sequence
from typing import TypeVar, cast

import torch
from torch import Tensor

from packmul.weight.checks import check_dense
from packmul.weight.slicing import any_columns, disown
from packmul.weight.tensor import Weight

Whole = TypeVar("Whole", bound=Tensor)


def shard(tensor: Whole, rank: int, world_size: int, *, dim: int, multiple: int = 1) -> Whole:
    """Returns an exact copy of `tensor.tensor_split(world_size, dim)[rank]`, for any weight.

    Args:
        tensor: A `Weight`, or a dense tensor that goes with one, such as its bias or its input.
        rank: From 0 to `world_size - 1`. Where sizes differ, the first ranks get more.
        world_size: The number of shards.
        dim: Of a weight: -2 for a column-parallel layer, -1 for a row-parallel one, -3 for experts.
        multiple: Shards start at multiples of this: a head's size, a group's, or 2 for the pairs
            of `interleave`.
    """
    if not isinstance(tensor, Weight):
        check_dense("tensor", tensor)
    check_count("world_size", world_size)
    check_count("multiple", multiple)
    if type(rank) is not int or not 0 <= rank < world_size:
        raise ValueError(f"rank is {rank!r}; it must be a whole number from 0 to {world_size - 1}")
    if type(dim) is not int or not -tensor.dim() <= dim < tensor.dim():
        raise IndexError(f"dim is {dim!r}; it must be from {-tensor.dim()} to {tensor.dim() - 1}")
    spans = divide(tensor.shape[dim], world_size, multiple, f"elements along dim {dim}")
    return cast(Whole, take(tensor, dim, [spans[rank]]))


def check_count(name: str, value: object) -> None:
    if type(value) is not int or value < 1:
        raise ValueError(f"{name} is {value!r}; it must be a positive whole number")


def divide(size: int, parts: int, multiple: int = 1, what: str = "elements") -> list[range]:
    """Divides `size` as evenly as `multiple` allows. The first parts are the longer ones."""
    units = -(-size // multiple)
    if units < parts:
        runs = f" in runs of {multiple}" if multiple > 1 else ""
        raise ValueError(f"{size} {what}{runs} are too few for {parts} ranks; each needs some")
    each, spare = divmod(units, parts)
    starts = [min((i * each + min(i, spare)) * multiple, size) for i in range(parts + 1)]
    return [*map(range, starts, starts[1:])]


def take(tensor: Tensor, dim: int, spans: Sequence[range]) -> Tensor:
    """Copies these spans, one after another, and keeps nothing of the whole alive."""
    dim %= tensor.dim()
    if not isinstance(tensor, Weight):
        return torch.cat([tensor.narrow(dim, span.start, len(span)) for span in spans], dim)
    parts: list[Tensor]
    if dim == tensor.dim() - 1:
        parts = [any_columns(tensor, span) for span in spans]
    else:
        parts = [tensor[(*[slice(None)] * dim, slice(span.start, span.stop))] for span in spans]
    return disown(cast(Weight, parts[0])) if len(parts) == 1 else torch.cat(parts, dim)
