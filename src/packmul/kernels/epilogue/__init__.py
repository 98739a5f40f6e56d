"""Describes epilogue.cuh: what a kernel does with its finished sums."""

from dataclasses import dataclass

import torch

from packmul.formats.scheme import dtype_name
from packmul.kernels.decoder import FLOAT_TYPES
from packmul.kernels.gemm.config import Config
from packmul.kernels.launch import Struct

ARGUMENTS = Struct("Arguments", y="Output::Bits*", y_stride="i64")
VECTOR_CHANNELS = 4  # that a thread stores at once


@dataclass(frozen=True)
class Epilogue:
    """Rounds the sums once and stores them."""

    out: torch.dtype
    aligned: bool = True  # every run of channels is whole, and aligned to its size

    def objection(self, config: Config) -> str | None:
        """Why this epilogue cannot follow that configuration, if there is a reason."""
        return None

    def takes_fragments(self) -> bool:
        """Whether it can do without the sums being staged."""
        return self.aligned

    def needs_empty_tiles(self) -> bool:
        """Whether it needs a tile for every piece of rows that there could be, even if empty."""
        return False

    def registers(self, config: Config) -> int:
        """That a math thread holds for the epilogue while its accumulators are alive."""
        return 0

    def shared_bytes(self, config: Config) -> int:
        """That the epilogue has to itself, at `kEpilogueOffset`."""
        return 0

    def source(self) -> str:
        """Comes after the kernel's constants, and before its headers."""
        return (
            f"using Output = {FLOAT_TYPES[self.out].cuda};\n"
            f"constexpr bool kAlignedOutput = {str(self.aligned).lower()};\n"
            f"{ARGUMENTS.declaration()}"
            '#include "epilogue/plain.cuh"\n'
        )

    def describe(self) -> str:
        """What it computes, for people."""
        return f"store the sums as {dtype_name(self.out)}"
