"""Stand-ins that carry a checkpoint's tensors through transformers' loader without reading them.

The loader renames them, and may stack experts and put gate and up together. Whatever else it does
to a dense one reads it; a quantized one refuses.
"""

from dataclasses import dataclass, replace
from typing import Any, NoReturn, Self

import torch
from torch import Tensor

from packmul._torch import tree_map_only
from packmul.checkpoints.contents import Packed, PackedExperts, Plain
from packmul.models.hf.gathering import GatheredDense, Item


class AbortError(BaseException):
    """Carries an error out of the loader, which would log an Exception and read on."""

    def __init__(self, error: Exception) -> None:
        self.error = error


@dataclass(frozen=True)
class Unread:
    """The loader indexes this when a tensor's turn has come, and then asks for a dtype.

    It asks for the model's even where the parameter has another, so the stored one is kept.
    """

    item: Item
    defers: bool  # even if it is dense

    def __getitem__(self, _: object) -> Self:
        return self

    def to(self, **_: object) -> "Tensor | Deferred":
        deferred = Single(None, self.item)
        return deferred if self.defers or not isinstance(self.item, Plain) else deferred.read()


@dataclass(frozen=True)
class Deferred:
    dtype: torch.dtype | None  # to read it in; None is the stored one

    def items(self) -> list[Item]:
        raise NotImplementedError

    def read(self) -> Tensor:
        raise NotImplementedError

    def expert(self, index: int) -> Tensor:
        """Reads one matrix of a dense 3-D tensor."""
        raise NotImplementedError

    @property
    def quantized_item(self) -> Packed | PackedExperts | None:
        return next((item for item in self.items() if not isinstance(item, Plain)), None)

    def to(self, *, dtype: torch.dtype | None = None, **_: object) -> Self:
        return replace(self, dtype=dtype or self.dtype)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.read(), name)

    def __getitem__(self, index: Any) -> Tensor:
        return self.read()[index]

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        first, dim = args[0], kwargs.get("dim", args[1] if len(args) > 1 else 0)
        if func is torch.stack and dim == 0 and all(map(_is_matrix, first)):
            return Stacked(first[0].dtype, [(single.item,) for single in first])
        if func is torch.cat and dim == 1 and _are_gate_and_up(first):
            gates, ups = (stacked.experts for stacked in first)
            return Stacked(first[0].dtype, [a + b for a, b in zip(gates, ups, strict=True)])
        if func is torch.transpose and isinstance(first, Single) and first.is_packed_experts:
            return first
        args, kwargs = tree_map_only(Deferred, lambda each: each.read(), (args, kwargs))
        return func(*args, **kwargs)

    def _read(self, item: Item) -> Tensor:
        if not isinstance(item, Plain):
            refuse(item)
        try:
            return item.read().to(self.dtype)
        except Exception as error:
            raise AbortError(error) from None


@dataclass(frozen=True)
class Single(Deferred):
    """Stands for one of the checkpoint's tensors or weights."""

    item: Item

    @property
    def is_packed_experts(self) -> bool:
        """Packed experts are `[E, N, K]` whichever way the model keeps them, so none is turned."""
        return not isinstance(self.item, Plain) and len(self.item.origin.shape) > 2

    @property
    def shape(self) -> torch.Size:
        if not isinstance(self.item, Plain) and not self.is_packed_experts:
            refuse(self.item)
        return torch.Size(self.item.origin.shape)

    def contiguous(self) -> Self:
        return self

    def items(self) -> list[Item]:
        return [self.item]

    def read(self) -> Tensor:
        return self._read(self.item)

    def expert(self, index: int) -> Tensor:
        if isinstance(self.item, GatheredDense):
            return self.item.expert(index).to(self.dtype)
        return self._read(Plain(self.item.origin.expert(index)))


@dataclass(frozen=True)
class Stacked(Deferred):
    """Stands for experts, each of which is one matrix, or a gate above an up projection."""

    experts: list[tuple[Item, ...]]

    @property
    def shape(self) -> torch.Size:
        if packed := self.quantized_item:
            refuse(packed)
        first = self.experts[0][0].origin
        for item in self.items():
            try:
                item.origin.check_shape(first.shape, cause=first.name)
            except ValueError as error:
                raise AbortError(error) from None
        rows, columns = first.shape
        return torch.Size([len(self.experts), len(self.experts[0]) * rows, columns])

    def items(self) -> list[Item]:
        return [item for parts in self.experts for item in parts]

    def read(self) -> Tensor:
        return torch.stack([self.expert(index) for index in range(len(self.experts))])

    def expert(self, index: int) -> Tensor:
        return torch.cat([*map(self._read, self.experts[index])])


def _is_matrix(value: object) -> bool:
    return isinstance(value, Single) and len(value.item.origin.shape) == 2


def _are_gate_and_up(values: Any) -> bool:
    if len(values) != 2 or not all(isinstance(value, Stacked) for value in values):
        return False
    gates, ups = (value.items() for value in values)
    if len(gates) != len(ups):
        message = f"there are {len(gates)} experts like {gates[0].origin}, but {len(ups)} like"
        raise AbortError(ValueError(f"{message} {ups[0].origin.name}"))
    return all(len(value.experts[0]) == 1 for value in values)


def refuse(item: Item) -> NoReturn:
    raise AbortError(
        ValueError(
            f"{item.origin} is quantized, and transformers merges or splits it in a way that "
            "packmul cannot follow; load_weights reads it"
        )
    )
