"""What every arrangement of a weight in memory offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor

from packmul.formats import Quantized, Scheme


@dataclass(frozen=True)
class Layout(ABC):
    """Where the codes, scales and zeros of an `[n, k]` weight lie in one flat uint8 buffer.

    Rows are written and read a range at a time, so that converting a weight never needs more
    than a slice of it unpacked. Reading gives back exactly what was written.
    """

    scheme: Scheme
    n: int
    k: int
    wide_scales: bool = field(default=False, kw_only=True)
    """The scales are too extreme for the usual arithmetic. Never affects where anything lies."""

    ROW_ALIGNMENT: ClassVar[int] = 64
    """A range starts at a multiple of this, and ends at one or at `n`."""

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The size of the buffer."""

    @abstractmethod
    def write(self, data: Tensor, start: int, rows: Quantized) -> bool:
        """Stores `rows`, which are on `data`'s device, from row `start` on, padding included.

        Returns whether these rows need `wide_scales`.
        """

    @abstractmethod
    def read(self, data: Tensor, start: int, stop: int) -> Quantized:
        """Returns rows `start` to `stop`, which may be views of `data`."""

    def blocks_of(self, data: Tensor) -> Iterator[tuple[slice, Quantized]]:
        """Reads the whole weight, a range of rows at a time."""
        for rows in row_ranges(self.n, self.k, data.device):
            yield rows, self.read(data, rows.start, rows.stop)


def row_ranges(
    n: int, k: int, device: torch.device, gpu_parts: int = 64, experts: int = 1
) -> list[slice]:
    """Cuts `n` rows into aligned ranges whose temporaries are small beside the packed weight.

    That weight has `experts` such matrices.
    """
    # On a CPU a range should stay in L2 as float32. On a GPU launches cost more than cache
    # misses, so ranges grow with the weight.
    elements = 1 << 19 if device.type == "cpu" else max(1 << 19, experts * n * k // gpu_parts)
    step = max(1, elements // k // Layout.ROW_ALIGNMENT) * Layout.ROW_ALIGNMENT
    return [slice(start, min(start + step, n)) for start in range(0, n, step)]
