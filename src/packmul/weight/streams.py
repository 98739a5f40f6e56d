"""A weight's contents on their way from one place to another, a block of rows at a time.

A weight is a list of equally shaped matrices under a leading shape, *lead*: `(E,)` for experts, and
`()` for a single one. Whatever makes or overwrites a weight describes it as a `Source`, and no rows
are produced until storage asks for them, one matrix after another.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from packmul.formats import Quantized, Scheme, decode
from packmul.layouts.base import Layout, row_ranges
from packmul.weight.order import Order, sort_columns

Lead = tuple[int, ...]


class Source(NamedTuple):
    scheme: Scheme
    lead: Lead
    n: int
    k: int  # stored
    matrices: Sequence[Iterable[Quantized]]  # each one's rows, in blocks of any height
    order: Order | None = None  # its columns are `[*lead, k]`
    x_scale: Tensor | None = None

    def companions(self) -> dict[str, Tensor]:
        """Returns what a weight holds beside its packed bytes, by attribute."""
        parts = {"_columns": self.order and self.order.columns, "_x_scale": self.x_scale}
        return {name: part for name, part in parts.items() if part is not None}

    def sorted(self, g_idx: Tensor) -> "Source":
        """Stores columns by group. `g_idx` is int64 `[matrices, k]`, and names the given groups."""
        sorting = sort_columns(self.scheme, g_idx.cpu())
        order = sorting.order
        return self._replace(
            scheme=sorting.scheme,
            k=sorting.k,
            matrices=[sorting.apply(i, blocks) for i, blocks in enumerate(self.matrices)],
            order=order and Order(order.columns.view(*self.lead, -1), order.k),
        )


@dataclass(frozen=True)
class Resident:
    """Views one matrix of a weight where it lies. Iterating gives its rows as they are stored."""

    layout: Layout
    data: Tensor
    order: Order | None
    experts: int  # in its weight

    def ranges(self) -> list[slice]:
        return row_ranges(self.layout.n, self.layout.k, self.data.device, experts=self.experts)

    def read(self, rows: slice) -> Quantized:
        return self.layout.read(self.data, rows.start, rows.stop)

    def __iter__(self) -> Iterator[Quantized]:
        return map(self.read, self.ranges())

    def decode_into(self, out: Tensor) -> None:
        """Writes its values, with the columns in their logical order."""
        working = torch.promote_types(out.dtype, torch.float32)
        places = None if self.order is None else self.order.places()
        for rows in self.ranges():
            values = decode(self.layout.scheme, self.read(rows), working)
            out[rows] = values if places is None else values.index_select(1, places)


def each_matrix(values: Tensor, lead: Sequence[int]) -> list[Tensor]:
    """Returns a view of each matrix in `[*lead, ...]`."""
    return [values[i] for i in range(lead[0])] if lead else [values]


@contextmanager
def naming_expert(index: int, lead: Sequence[int]) -> Iterator[None]:
    """Says which expert a complaint about values concerns."""
    try:
        yield
    except ValueError as error:
        if lead:
            error.args = (f"in expert {index}, {error}",)
        raise
