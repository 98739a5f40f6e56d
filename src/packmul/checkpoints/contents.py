"""What every reader gives: weights and tensors by name, each read when it is asked for."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, overload

import torch
from torch import Tensor

from packmul.checkpoints.heap import release_temporaries
from packmul.checkpoints.tensors import Entry
from packmul.formats import Quantized, Scheme
from packmul.layouts.base import row_ranges
from packmul.weight import Weight
from packmul.weight.create import from_blocks


class Convertible(Protocol):
    def to_weight(self, dtype: torch.dtype, device: torch.device) -> Weight: ...


@dataclass(frozen=True)
class Matrix:
    """A quantized matrix that is unpacked a range of rows at a time."""

    scheme: Scheme
    n: int
    k: int
    rows: Callable[[slice], Quantized]
    g_idx: Tensor | None = None

    def to_weight(self, dtype: torch.dtype, device: torch.device) -> Weight:
        blocks = map(self.rows, row_ranges(self.n, self.k, device))
        return from_blocks(self.scheme, self.n, self.k, blocks, dtype, device, self.g_idx)


@dataclass(frozen=True)
class Packed:
    """A quantized matrix in a file. Its shapes have been checked; its values have not."""

    origin: Entry
    open: Callable[[], Convertible]

    def read(self, dtype: torch.dtype, device: torch.device) -> Weight:
        try:
            weight = self.open().to_weight(dtype, device)
        except ValueError as error:
            raise ValueError(f"cannot read {self.origin}: {error}") from None
        release_temporaries(weight.numel())
        return weight


@dataclass(frozen=True)
class Plain:
    """A tensor that is not quantized."""

    origin: Entry
    adjust: Callable[[Tensor], Tensor] | None = None

    def read(self) -> Tensor:
        tensor = self.origin.read()
        return tensor if self.adjust is None else self.adjust(tensor)


class Experts(Sequence[Weight]):
    """Equally shaped weights, with the part of a tensor's interface that suits `[E, N, K]`."""

    def __init__(self, weights: Sequence[Weight]) -> None:
        self._weights = tuple(weights)
        first = self._weights[0]
        self.shape = torch.Size([len(weights), *first.shape])
        self.dtype, self.device = first.dtype, first.device
        self.nbytes = sum(weight.nbytes for weight in weights)

    def __len__(self) -> int:
        return len(self._weights)

    def __iter__(self) -> Iterator[Weight]:
        return iter(self._weights)

    @overload
    def __getitem__(self, index: int) -> Weight: ...
    @overload
    def __getitem__(self, index: slice) -> "Experts": ...
    def __getitem__(self, index: int | slice) -> "Weight | Experts":
        return Experts(self._weights[index]) if isinstance(index, slice) else self._weights[index]

    def to(self, *arguments: Any, **keywords: Any) -> "Experts":
        moved: list[Any] = [weight.to(*arguments, **keywords) for weight in self]
        return Experts(moved)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        dense = torch.empty(self.shape, dtype=dtype or self.dtype, device=self.device)
        for expert, weight in enumerate(self):
            dense[expert] = weight.dequantize(dtype)
        return dense

    def __repr__(self) -> str:
        return f"Experts({len(self)} x {self[0]!r})"


@dataclass(frozen=True)
class PackedExperts:
    origin: Entry
    experts: list[Packed]

    def read(self, dtype: torch.dtype, device: torch.device) -> Experts:
        return Experts([expert.read(dtype, device) for expert in self.experts])


@dataclass
class Contents:
    items: dict[str, Plain | Packed | PackedExperts] = field(default_factory=dict)
    notes: dict[str, None] = field(default_factory=dict)  # an ordered set

    @property
    def is_quantized(self) -> bool:
        return not all(isinstance(item, Plain) for item in self.items.values())

    def note(self, text: str) -> None:
        """Records a way in which the model will not run quite as its producer meant."""
        self.notes[text] = None

    def note_activations(self) -> None:
        self.note("it quantizes activations, but in packmul activations stay in 16 bits")

    def note_cache(self) -> None:
        self.note("it quantizes the KV cache, but in packmul the cache stays in 16 bits")

    def warn(self, source: object) -> None:
        for text in self.notes:
            warnings.warn(f"{source}: {text}", stacklevel=3)
