"""What a plan depends on."""

from typing import NamedTuple

from packmul.hardware import Hardware
from packmul.kernels import Types
from packmul.kernels.routing import Grouping
from packmul.layouts.records import BLOCK_K


class Request(NamedTuple):
    hardware: Hardware
    types: Types
    m: int
    n: int
    k: int
    batch_invariant: bool = False
    grouping: Grouping | None = None  # if the types are grouped; then `m` counts rows

    @property
    def k_blocks(self) -> int:
        return -(-self.k // BLOCK_K)
