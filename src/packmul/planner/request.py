"""What a plan depends on."""

from typing import NamedTuple

from packmul.hardware import Hardware
from packmul.kernels import Types
from packmul.layouts.records import BLOCK_K


class Request(NamedTuple):
    hardware: Hardware
    types: Types
    m: int
    n: int
    k: int
    batch_invariant: bool = False

    @property
    def k_blocks(self) -> int:
        return -(-self.k // BLOCK_K)
