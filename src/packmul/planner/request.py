"""What a plan depends on, and which token counts share one."""

from typing import NamedTuple

from packmul.hardware import Hardware
from packmul.kernels import Types
from packmul.kernels.moe.routing import Grouping
from packmul.layouts.tiles import TILE_K

EXACT_ROWS = 32  # up to which a layer of experts may plan each token count by itself


def bucket(m: int) -> int:
    """Returns the largest token count that is planned like `m`.

    Steps follow the tiles, which grow by 8 tokens and then by 16. While a few tiles cover the call,
    a coarser step would rule out the one that fits. Beyond that, an eighth hardly moves the choice.
    """
    step = 8 if m <= 32 else 16 if m <= 512 else 1 << (m - 1).bit_length() - 4
    return m + -m % step


def row_bucket(m: int) -> int:
    """Buckets the rows of a grouped call, whose routing matters more than their number."""
    return m + -m % (1 << max(3, (m - 1).bit_length() - 3))


class Request(NamedTuple):
    hardware: Hardware
    types: Types
    m: int
    n: int
    k: int
    batch_invariant: bool = False
    grouping: Grouping | None = None  # if the types are grouped; then `m` counts rows

    def bucketed(self) -> "Request":
        """Returns the request that is planned in its place."""
        m, grouping = self.m, self.grouping
        if grouping is None:
            return self._replace(m=bucket(m))
        return self._replace(m=row_bucket(m) if grouping.sorted or m > EXACT_ROWS else m)

    @property
    def k_tiles(self) -> int:
        return -(-self.k // TILE_K)
