"""Describes plain.cuh: what a kernel does with its finished sums."""

from dataclasses import dataclass

import torch

from packmul.formats.scheme import dtype_name
from packmul.kernels.decoder import FLOAT_TYPES
from packmul.kernels.gemm.config import Config
from packmul.kernels.launch import COPY_BYTES, Struct

ARGUMENTS = Struct("Arguments", y="Output::Bits*", y_stride="i64")
VECTOR_CHANNELS = 4  # that a thread stores at once


@dataclass(frozen=True)
class Epilogue:
    """Rounds the sums once and stores them."""

    out: torch.dtype
    aligned: bool = True  # every vector of channels is whole, and aligned to its size
    tma_aligned: bool = True  # so is every row, to 16 bytes

    @staticmethod
    def for_dense_rows(out: torch.dtype, n: int) -> "Epilogue":
        """Returns the one for a new output with so many channels."""
        return Epilogue(out, n % VECTOR_CHANNELS == 0, n * out.itemsize % COPY_BYTES == 0)

    def objection(self, config: Config) -> str | None:
        """Says why this epilogue cannot follow that configuration, if there is a reason."""
        return None

    def takes_fragments(self) -> bool:
        """Tells whether it can take sums from registers, with no trip through shared memory."""
        return self.aligned

    def takes_tokens(self) -> bool:
        """Tells whether it can also take them a token at a time, as a transposed tile has them."""
        return type(self) is Epilogue

    def takes_tma_stores(self) -> bool:
        """Tells whether TMA could store its tile as it lies, once that is rounded."""
        is_plain = type(self) is Epilogue and self.out.itemsize == 2
        return is_plain and self.aligned and self.tma_aligned

    def needs_empty_tiles(self) -> bool:
        """Tells whether it must run for every M-tile that there could be, even an empty one."""
        return False

    def follows_spread_kernel(self) -> bool:
        """Tells whether its CTAs start beside those of a kernel that `Recipe.spread` widens."""
        return False

    def registers(self, config: Config) -> int:
        """Counts what a math thread holds for the epilogue while its accumulators are alive."""
        return 0

    def shared_bytes(self, config: Config) -> int:
        """Counts the bytes that the epilogue has to itself, at `kEpilogueOffset`."""
        return 0

    def source(self) -> str:
        """Returns the C++ that defines `Arguments` and `Epilogue`, as params.cuh says."""
        return (
            f"using Output = {FLOAT_TYPES[self.out].cuda};\n"
            f"constexpr bool kAlignedOutput = {str(self.aligned).lower()};\n"
            f"{ARGUMENTS.declaration()}"
            '#include "epilogue/plain.cuh"\n'
        )

    def describe(self) -> str:
        """Says what it computes, for people."""
        return f"store the sums as {dtype_name(self.out)}"
