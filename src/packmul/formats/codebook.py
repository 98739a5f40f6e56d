"""`Codebook`: a format of the user's own."""

from collections.abc import Sequence
from numbers import Real
from typing import cast

import torch
from torch import Tensor

from packmul.formats.numbers import FORMATS, Format, TableFormat

MAX_VALUES = 16


class Codebook:
    """A format in which code `i` stands for `values[i]`. Pass it in place of a format's name.

    Args:
        values: 2 to 16 finite numbers in any order, which are rounded to float32. A code takes as
            few bits as can tell them apart.
    """

    def __init__(self, values: Sequence[float] | Tensor) -> None:
        self._format = table_format(values)

    @property
    def values(self) -> tuple[float, ...]:
        return self._format.values

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Codebook) and self.values == other.values

    def __hash__(self) -> int:
        return hash(self.values)

    def __repr__(self) -> str:
        return f"Codebook({list(self.values)})"


def table_format(values: object) -> Format:
    """Returns the format with these values, which is `nf4` if they are its."""
    listed = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(listed, list | tuple | range):
        raise TypeError(f"values is a {type(values).__name__}; it must be a list or a 1-D tensor")
    if not 2 <= len(listed) <= MAX_VALUES:
        raise ValueError(f"values has length {len(listed)}; it must be from 2 to {MAX_VALUES}")
    for i, value in enumerate(listed):
        if not isinstance(value, Real) or isinstance(value, bool):
            raise TypeError(f"values[{i}] is a {type(value).__name__}; it must be a number")
        if not abs(cast(float, value)) <= torch.finfo(torch.float32).max:
            raise ValueError(f"values[{i}] is {value}; it must be finite in float32")
    table = tuple(torch.tensor([*map(float, listed)], dtype=torch.float32, device="cpu").tolist())
    if not any(table):
        raise ValueError("values holds only zeros; at least one must be another number")
    nf4 = FORMATS["nf4"]
    if table == nf4.values:
        return nf4
    return TableFormat("codebook", (len(table) - 1).bit_length(), nf4.usual_group_size, table)


def get_format(format: object) -> Format:
    if isinstance(format, Codebook):
        return format._format
    if not isinstance(format, str) or format not in FORMATS:
        raise ValueError(
            f"format is {format!r}; it must be one of {', '.join(FORMATS)}, or a Codebook"
        )
    return FORMATS[format]
