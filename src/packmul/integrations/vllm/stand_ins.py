"""Finds out which part of a quantized matrix vLLM's loaders would put where.

Each family has its own loader, which renames, splits and shards dense tensors. So we hand it a
stand-in for each weight, which has a shape and no values, and note the copies that it makes.
"""

import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from packmul._torch import disabled_torch_function, make_wrapper_subclass, to_copy, tree_map_only
from packmul.integrations.vllm import logger
from packmul.weight import Weight
from packmul.weight.sharding import take

aten = torch.ops.aten

_CPU = torch.device("cpu")
_COPIES = aten.clone, aten.contiguous, to_copy, aten.to


class Matrix(NamedTuple):
    name: str
    shape: tuple[int, int]
    read: Callable[[torch.device], Weight]


class Copy(NamedTuple):
    """A block of a matrix that went into whole rows of a parameter."""

    start: int  # the first of them; those of experts are counted on from one to the next
    matrix: Matrix
    rows: range
    columns: range

    def read(self, device: torch.device) -> Weight:
        weight: Any = self.matrix.read(device)
        for dim, span in enumerate((self.rows, self.columns)):
            weight = weight if len(span) == weight.shape[dim] else take(weight, dim, [span])
        assert isinstance(weight, Weight)
        return weight


# For each parameter's storage, the latest copy that starts at each row.
_copies: weakref.WeakKeyDictionary[Any, dict[int, Copy]] = weakref.WeakKeyDictionary()


class StandIn(Tensor):
    """A view of a matrix. Anything but a view of it, or a copy, gets its dense values."""

    matrix: Matrix
    place: Tensor  # the same view, of a tensor on the meta device

    @staticmethod
    def __new__(cls: type["StandIn"], matrix: Matrix, place: Tensor) -> "StandIn":
        geometry = place.shape, place.stride(), place.storage_offset()
        self = make_wrapper_subclass(cls, *geometry, dtype=place.dtype, device=_CPU)
        self.matrix, self.place = matrix, place
        return self

    def __init__(self, *arguments: object) -> None:
        pass

    @staticmethod
    def of(matrix: Matrix, dtype: torch.dtype) -> "StandIn":
        return StandIn(matrix, torch.empty(matrix.shape, dtype=dtype, device="meta"))

    __torch_function__ = disabled_torch_function

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        first, kwargs = args[0], kwargs or {}
        if isinstance(first, StandIn):
            # A copy of a view with more dimensions is how `reshape` reorders rows.
            if func.overloadpacket in _COPIES and first.dim() <= 2:
                return StandIn(first.matrix, first.place)
            if func.is_view:
                views = func(first.place, *args[1:], **kwargs)
                return tree_map_only(Tensor, lambda view: first._viewed(view), views)
        elif func is aten.copy_.default:
            args[1]._note_copy(first)
            if first.is_meta:
                return first
        args, kwargs = tree_map_only(StandIn, StandIn._dense, (args, kwargs))
        return func(*args, **kwargs)

    def _viewed(self, view: Tensor) -> "StandIn":
        if view.untyped_storage() is not self.place.untyped_storage():  # `reshape` has copied
            raise NotImplementedError(f"vLLM reorders {self.matrix.name}, which is quantized")
        return StandIn(self.matrix, view)

    def _dense(self) -> Tensor:
        logger.info("vLLM needs %s as a dense tensor", self.matrix.name)
        place = self.place
        whole = self.matrix.read(_CPU).dequantize(place.dtype)
        return whole.as_strided(place.shape, place.stride(), place.storage_offset())

    def _note_copy(self, target: Tensor) -> None:
        """Any other kind of copy leaves a gap, for which `copies_into` raises."""
        place, k = self.place, self.matrix.shape[1]
        if place.dim() != 2 or place.shape != target.shape or not target.is_contiguous():
            return
        (height, width), (row, column) = place.shape, divmod(int(place.storage_offset()), k)
        if place.stride() == (k, 1) and column + width <= k:
            start = int(target.storage_offset()) // width
            copy = Copy(start, self.matrix, range(row, row + height), range(column, column + width))
            _copies.setdefault(target.untyped_storage(), {})[start] = copy


def is_filled(parameter: Tensor) -> bool:
    """Says whether each of the parameter's rows is a copy from a quantized matrix."""
    copies, width = _copies.get(parameter.untyped_storage(), {}), parameter.shape[-1]
    ends = [start + len(copies[start].rows) for start in sorted(copies)]
    has_gaps = [0, *ends] != [*sorted(copies), parameter.numel() // width]
    return not has_gaps and all(len(copy.columns) == width for copy in copies.values())


def copies_into(parameter: Tensor, name: str) -> list[Copy]:
    """Returns the copies that fill the parameter, in the order of its rows."""
    if not is_filled(parameter):
        raise ValueError(
            f"vLLM did not fill {name} with rows of packmul's weights. Either some are missing or "
            "dense, or its loader for this model reorders them"
        )
    copies = _copies.pop(parameter.untyped_storage())
    return [copies[start] for start in sorted(copies)]
