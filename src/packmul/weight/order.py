"""Act-order: a weight whose groups are not runs of adjacent columns.

Its columns are stored sorted by group, and a call gathers x's columns to match. Groups of unequal
size, as in a shard along K, are padded to whole stored groups, where x gets zeros. To layouts and
kernels the result is an ordinary weight of the *stored* K.
"""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from packmul.formats import GROUP_SIZES, Quantized, Scheme


class Order(NamedTuple):
    columns: Tensor  # int32: for each stored column, the logical one, or `k` for padding
    k: int

    def places(self) -> Tensor:
        """For each logical column, the stored one."""
        return self.columns.argsort()[: self.k]


class Sorting(NamedTuple):
    """How to store a matrix that comes with a group index."""

    scheme: Scheme
    k: int  # stored
    order: Order | None  # None if the columns stay as they are
    groups: Tensor  # for each stored group, the given one

    def apply(self, rows: Quantized) -> Quantized:
        codes, groups = rows.codes, self.groups.to(rows.codes.device)
        if self.order is not None:
            codes = gather(codes, self.order.columns.to(codes.device), self.order.k)
        zeros = None if rows.zeros is None else rows.zeros.index_select(1, groups)
        return rows._replace(codes=codes, scales=rows.scales.index_select(1, groups), zeros=zeros)


def gather(x: Tensor, columns: Tensor, k: int) -> Tensor:
    """`[..., k]` -> `[..., stored K]`."""
    return (x if columns.shape[0] == k else pad(x, (0, 1))).index_select(-1, columns)


def sort_columns(scheme: Scheme, g_idx: Tensor) -> Sorting:
    """Takes a checked int64 `g_idx` on the CPU."""
    k = len(g_idx)
    sorted_groups, columns = g_idx.sort(stable=True)
    groups, counts = sorted_groups.unique_consecutive(return_counts=True)
    if len(groups) == 1 and scheme.group_size is None:
        return Sorting(scheme, k, None, groups)

    # Smaller stored groups need less padding, but repeat their scales more often.
    group_bits = 8 * (scheme.scale_dtype.itemsize + scheme.has_zeros * scheme.zero_dtype.itemsize)

    def stored_k(size: int) -> int:
        return k + int((-counts[:-1] % size).sum())

    def bits(size: int) -> int:
        return stored_k(size) * scheme.format.bits + -(-stored_k(size) // size) * group_bits

    limit = scheme.group_size or max(GROUP_SIZES)
    size = min([limit, *sorted((s for s in GROUP_SIZES if s < limit), reverse=True)], key=bits)
    padding = -counts % size
    shifts = (padding.cumsum(0) - padding).repeat_interleave(counts)
    stored = columns.new_full((stored_k(size),), k, dtype=torch.int32)
    stored[torch.arange(k, device="cpu") + shifts] = columns.int()
    unmoved = len(stored) == k and bool((stored.diff() == 1).all())
    return Sorting(
        replace(scheme, group_size=size),
        len(stored),
        None if unmoved else Order(stored, k),
        groups.repeat_interleave((counts + padding) // size),
    )


def check_order(name: str, order: Order) -> None:
    found = order.columns.sort().values
    if not found.equal(torch.arange(len(found), device=found.device).clamp(max=order.k).int()):
        raise ValueError(
            f"{name} must hold each column from 0 to {order.k - 1} once, and otherwise {order.k}"
        )


def same_order(a: Order | None, b: Order | None) -> bool:
    if a is None or b is None:
        return a is b
    if a.columns.shape != b.columns.shape or a.k != b.k:
        return False
    return a.columns.is_meta or a.columns.equal(b.columns)
