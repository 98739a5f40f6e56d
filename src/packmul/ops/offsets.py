"""What `grouped_linear`'s offsets mean, worked out on their device with no wait for it."""

import torch
from torch import Tensor


def row_ends(offsets: Tensor, m: int) -> Tensor:
    """Keeps the offsets within the rows, and from going backwards."""
    return offsets.long().clamp(0, m).cummax(0).values


def experts_of_rows(offsets: Tensor, m: int) -> Tensor:
    """Returns each row's expert. The rows after the last one's get the number of experts."""
    rows = torch.arange(m, device=offsets.device)
    return torch.searchsorted(offsets.long().cummax(0).values, rows, right=True)
