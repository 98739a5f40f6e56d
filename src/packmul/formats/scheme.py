"""How a matrix is quantized, and its contents in a form that no kernel has touched."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from packmul.formats.numbers import Format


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


class Quantized(NamedTuple):
    """Whole rows of a quantized matrix."""

    codes: Tensor  # uint8 [rows, K]
    scales: Tensor  # [rows, groups]
    zeros: Tensor | None  # uint8 [rows, groups]
