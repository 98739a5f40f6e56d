"""Low-rank updates of experts, as LoRA trains them, beside weights that stay packed.

Only the device knows how many rows an expert has. So each expert's rows are padded to M-tiles of
one length, whose number has a bound that the host knows, and a batched matmul multiplies each by
its expert's factors. Nothing waits for the device, and no gradient is summed by atomics.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from packmul.ops.offsets import experts_of_rows


class Update(NamedTuple):
    """Adds `scale * b @ a` to the weight that its layer holds under this name."""

    name: str
    a: Tensor  # [E, r, K]
    b: Tensor  # [E, N, r]
    scale: float


def add_updates(y: Tensor, x: Tensor, offsets: Tensor, updates: Sequence[Update]) -> Tensor:
    """Takes `grouped_linear`'s result for these rows, and gives that of the updated experts."""
    if not updates:
        return y
    (m, k), count = x.shape, len(offsets)
    length = m // (2 * count) + 1  # so that padding adds at most about half of the rows
    m_tiles = min(m, m // length + count + 1)
    rows, tiles, experts = (torch.arange(size, device=x.device) for size in (m, m_tiles, count))

    padding = -pad(offsets, (1, 0)).diff() % length
    shifts = pad(padding.cumsum(0), (1, 0))  # from an expert's rows to those of its M-tiles
    places = rows + shifts[experts_of_rows(offsets, m)]
    owners = torch.searchsorted(offsets + shifts[1:], tiles * length, right=True)
    choice = (owners[:, None] == experts).to(x.dtype)  # all zeros after the last expert's rows
    padded = x.new_zeros(m_tiles * length, k).index_copy(0, places, x).view(m_tiles, length, k)

    for update in updates:
        a, b = (torch.tensordot(choice, factor.to(x.dtype), 1) for factor in (update.a, update.b))
        products = (padded @ a.mT @ b.mT).flatten(0, 1)
        y = y.add(products.index_select(0, places), alpha=update.scale)
    return y
