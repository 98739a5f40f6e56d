"""Random quantized weights as codes and scales, which every contender can be given."""

import math
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

import packmul as pm
from packmul.formats import FORMATS, GroupSize, get_group_shape

_SIGMAS = 2.75  # the largest of 128 normal numbers, typically
_QUANTILES = 4096
_STEP = 1 << 26  # elements made at once


class Coded(NamedTuple):
    format: str
    codes: Tensor  # uint8 [..., N, K]
    scales: Tensor  # [..., blocks along N, blocks along K]
    group_size: GroupSize

    def expert(self, index: int) -> Self:
        return self._replace(codes=self.codes[index], scales=self.scales[index])

    def pack(self, **options: Any) -> pm.Weight:
        return pm.pack(
            self.codes, self.format, scales=self.scales, group_size=self.group_size, **options
        )

    def dense(self) -> Tensor:
        """Decodes one matrix to float32 `[N, K]`."""
        table = torch.tensor(FORMATS[self.format].values, device=self.codes.device)
        (n, k), (rows, columns) = self.codes.shape, self.scales.shape
        blocks = table[self.codes.int()].view(rows, n // rows, columns, k // columns)
        return blocks.mul_(self.scales.float()[:, None, :, None]).view(n, k)


def random_coded(
    format: str,
    shape: tuple[int, ...],
    generator: torch.Generator,
    group_size: GroupSize = "auto",
    scale_dtype: torch.dtype = torch.bfloat16,
) -> Coded:
    """Draws bell-shaped weights, since a GPU's power, and so its clock, depends on the data.

    A product with them is about as large as its input. `scale_dtype` yields to a format's own.
    """
    numbers, (*experts, n, k) = FORMATS[format], shape
    random = {"generator": generator, "device": generator.device}
    values = torch.tensor(numbers.values).nan_to_num(math.inf)
    normal = torch.special.ndtri((torch.arange(_QUANTILES) + 0.5) / _QUANTILES)
    nearest = (normal[:, None] * numbers.largest / _SIGMAS - values).abs().argmin(1)
    table = nearest.to(generator.device, torch.uint8)
    codes = table.new_empty(shape)
    for part in codes.view(-1).split(_STEP):
        part.copy_(table[torch.randint(_QUANTILES, part.shape, dtype=torch.int32, **random)])

    height, width = get_group_shape(numbers, group_size)
    scales = torch.rand(*experts, n // (height or n), k // (width or k), **random).add_(0.5)
    scales /= values[nearest].std().item() * math.sqrt(k)
    if numbers.usual_scale_dtype == torch.float8_e8m0fnu:  # a biased exponent alone
        exponents = scales.log2_().round_().add_(127).to(torch.uint8)
        return Coded(format, codes, exponents.view(torch.float8_e8m0fnu), group_size)
    return Coded(format, codes, scales.to(scale_dtype), group_size)
