"""What every arrangement of a weight in memory offers."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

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

    ROW_ALIGNMENT: ClassVar[int] = 64
    """A range starts at a multiple of this, and ends at one or at `n`."""

    @property
    @abstractmethod
    def nbytes(self) -> int:
        """The size of the buffer."""

    @abstractmethod
    def write(self, data: Tensor, start: int, rows: Quantized) -> None:
        """Stores `rows`, which are on `data`'s device, from row `start` on, padding included."""

    @abstractmethod
    def read(self, data: Tensor, start: int, stop: int) -> Quantized:
        """Returns rows `start` to `stop`."""
