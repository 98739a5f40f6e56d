"""How a matrix is quantized, and its contents in a form that no kernel has touched."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from packmul.formats.numbers import Format

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32)
GROUP_SIZES = (32, 64, 128)

GroupSize = int | Literal["auto"] | None


@dataclass(frozen=True)
class Scheme:
    """Everything needed to read codes, apart from the matrix's shape."""

    format: Format
    group_size: int | None  # 32, 64 or 128; None is one group a row
    scale_dtype: torch.dtype  # float16, bfloat16 or float32
    has_zeros: bool

    def groups(self, k: int) -> int:
        """Groups in a row of `k` codes. The last one may be short."""
        return 1 if self.group_size is None else -(-k // self.group_size)

    def __str__(self) -> str:
        groups = "one group a row" if self.group_size is None else f"groups of {self.group_size}"
        zeros = "zero points" if self.has_zeros else "symmetric"
        return f"{self.format.name}, {groups}, {dtype_name(self.scale_dtype)} scales, {zeros}"


class Quantized(NamedTuple):
    """Whole rows of a quantized matrix."""

    codes: Tensor  # uint8 [rows, K]
    scales: Tensor  # [rows, groups]
    zeros: Tensor | None  # uint8 [rows, groups]

    def map(self, function: Callable[[Tensor], Tensor]) -> "Quantized":
        zeros = None if self.zeros is None else function(self.zeros)
        return Quantized(function(self.codes), function(self.scales), zeros)

    def take(self, rows: slice) -> "Quantized":
        return self.map(lambda part: part[rows])

    def to(self, device: torch.device) -> "Quantized":
        return self.map(lambda part: part.to(device))

    @staticmethod
    def cat(pieces: Sequence["Quantized"], dim: int = 0) -> "Quantized":
        zeros = [piece.zeros for piece in pieces if piece.zeros is not None]
        return Quantized(
            torch.cat([piece.codes for piece in pieces], dim),
            torch.cat([piece.scales for piece in pieces], dim),
            torch.cat(zeros, dim) if zeros else None,
        )


def get_group_size(format: Format, group_size: object) -> int | None:
    if group_size is None:
        return None
    if isinstance(group_size, str) and group_size == "auto":
        return format.usual_group_size
    if not isinstance(group_size, Integral) or group_size not in GROUP_SIZES:
        raise ValueError(
            f"group_size is {group_size!r}; it must be {', '.join(map(str, GROUP_SIZES))}, "
            "None (one group a row) or 'auto'"
        )
    return int(group_size)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
