"""The reference decoder: the definition of what codes mean."""

import torch
from torch import Tensor

from packmul.formats.scheme import Quantized, Scheme


def decode(scheme: Scheme, rows: Quantized, dtype: torch.dtype = torch.float32) -> Tensor:
    """`(code - zero) * scale`, exact in float64, and in float32 too if scales have 16 bits."""
    values = rows.codes.to(dtype, memory_format=torch.contiguous_format)
    k = values.shape[1]
    size = scheme.group_size or k
    whole = k // size
    if rows.zeros is None:
        values -= scheme.format.default_zero
    # Whole groups, then the short one: both as [row, group, element] views.
    for part, groups in (
        (values[:, : whole * size].unflatten(1, (whole, size)), slice(whole)),
        (values[:, None, whole * size :], slice(whole, None)),
    ):
        if part.numel():
            if rows.zeros is not None:
                part -= rows.zeros[:, groups, None].to(dtype)
            part *= rows.scales[:, groups, None].to(dtype)
    return values
