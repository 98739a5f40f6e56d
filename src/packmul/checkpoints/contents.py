"""What every reader gives: weights and tensors by name, each read when it is asked for."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self, cast

import torch
from torch import Tensor

from packmul.checkpoints.tensors import Entry
from packmul.formats import Activations, Outer, Quantized, Scheme
from packmul.layouts.base import row_ranges
from packmul.weight import Weight
from packmul.weight.create import from_source
from packmul.weight.state import Stored
from packmul.weight.streams import Source


@dataclass(frozen=True)
class Matrix:
    """A quantized matrix that is unpacked a range of rows at a time."""

    scheme: Scheme
    n: int
    k: int
    rows: Callable[[slice], Quantized]
    g_idx: Tensor | None = None
    x_scale: Tensor | None = None

    def map(self, scheme: Scheme, change: Callable[[Quantized], Quantized]) -> Self:
        return replace(self, scheme=scheme, rows=lambda span: change(self.rows(span)))

    def with_outer(self, number: Tensor, divides: bool = False) -> Self:
        """Puts one more scale over the whole matrix."""
        scheme = replace(self.scheme, outer=Outer(None, number.dtype, divides))
        column = number.view(1, 1).expand(self.n, 1)
        return self.map(scheme, lambda rows: rows._replace(outer_scales=column[: len(rows.codes)]))

    def to_weight(self, dtype: torch.dtype, device: torch.device) -> Weight:
        blocks = map(self.rows, row_ranges(self.n, self.k, device))
        source = Source(self.scheme, (), self.n, self.k, [blocks], x_scale=self.x_scale)
        return from_source(source, dtype, device, self.g_idx)


@dataclass(frozen=True)
class Packed:
    """A quantized matrix in a file. Its shapes have been checked; its values have not."""

    origin: Entry
    open: Callable[[], Matrix | Stored]
    activations: Activations | None = None  # the producer's choice; a `Stored` holds its own
    x_scale: Entry | None = None  # if those are static
    x_scale_divides: bool = False
    embeds_by_column: bool = False  # if it is an embedding, whether a token is a column

    def map(self, change: Callable[[Matrix], Matrix]) -> Self:
        return replace(self, open=lambda: change(cast(Matrix, self.open())))


@dataclass(frozen=True)
class Plain:
    """A tensor that is not quantized."""

    origin: Entry
    adjust: Callable[[Tensor], Tensor] | None = None

    def read(self) -> Tensor:
        tensor = self.origin.read()
        return tensor if self.adjust is None else self.adjust(tensor)


@dataclass(frozen=True)
class PackedExperts:
    """The matrices of one `[E, N, K]` weight."""

    origin: Entry
    experts: list[Packed]


@dataclass
class Contents:
    items: dict[str, Plain | Packed | PackedExperts] = field(default_factory=dict)
    notes: dict[str, None] = field(default_factory=dict)  # an ordered set
    activation_notes: dict[str, None] = field(default_factory=dict)
    activation_refusal: str | None = None  # raised unless the caller chooses the activations

    @property
    def is_quantized(self) -> bool:
        return not all(isinstance(item, Plain) for item in self.items.values())

    def is_packed_head(self, name: str) -> bool:
        """A head with codes of its own is not the embedding, whatever the config says."""
        return name.endswith("lm_head.weight") and isinstance(self.items.get(name), Packed)

    def note(self, text: str) -> None:
        """Records a way in which the model will not run quite as its producer meant."""
        self.notes[text] = None

    def note_activations(self, reason: str = "are of a kind that packmul lacks") -> None:
        self.activation_notes[
            f"its quantized activations {reason}, so those activations stay in 16 bits"
        ] = None

    def note_cache(self) -> None:
        self.note("it quantizes the KV cache, but in packmul the cache stays in 16 bits")

    def warn(self, source: object, activations: bool) -> None:
        """A caller who chose the activations needs no word about the checkpoint's."""
        for text in self.notes | (self.activation_notes if activations else {}):
            warnings.warn(f"{source}: {text}", stacklevel=3)
