"""What a plan depends on."""

from typing import NamedTuple

from packmul.hardware import Hardware
from packmul.kernels import Types
from packmul.kernels.moe.routing import Grouping
from packmul.layouts.tiles import TILE_K
from packmul.planner.buckets import EXACT_ROWS, bucket, row_bucket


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
