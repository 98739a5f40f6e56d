"""Act-order: a weight whose groups do not consist of adjacent columns.

Its columns are stored sorted by group, and a call gathers x's columns to match. Groups of unequal
size, as in a shard along K, are padded to whole stored groups, where x gets zeros. To layouts and
kernels the result is an ordinary weight of the *stored* K. Each expert has its own order, padded at
the end to the width of the widest.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from packmul.formats import GROUP_SIZES, Quantized, Scheme


class Order(NamedTuple):
    columns: Tensor  # int32 [..., stored K]: the logical column, or `k` for padding
    k: int

    def places(self) -> Tensor:
        """Returns the stored column of each logical one."""
        return self.columns.argsort()[..., : self.k]


class Sorting(NamedTuple):
    """Says how to store matrices that come with a group index each."""

    scheme: Scheme
    k: int  # stored
    order: Order | None  # [matrices, k]; None if all columns stay as they are
    groups: Tensor  # [matrices, stored groups]: the given group

    def apply(self, index: int, blocks: Iterable[Quantized]) -> Iterator[Quantized]:
        """Yields the rows of matrix `index` as they are stored."""
        for rows in blocks:
            codes, groups = rows.codes, self.groups[index].to(rows.codes.device)
            if self.order is not None:
                codes = gather(codes, self.order.columns[index].to(codes.device), self.order.k)
            zeros = None if rows.zeros is None else rows.zeros.index_select(1, groups)
            scales = rows.scales.index_select(1, groups)
            yield rows._replace(codes=codes, scales=scales, zeros=zeros)


def gather(x: Tensor, columns: Tensor, k: int) -> Tensor:
    """Turns `[..., k]` into `[..., stored K]`."""
    return (x if columns.shape[0] == k else pad(x, (0, 1))).index_select(-1, columns)


def sort_columns(scheme: Scheme, g_idx: Tensor) -> Sorting:
    """Takes a checked int64 `[matrices, K]` on the CPU."""
    count, k = g_idx.shape
    runs = [row.unique(return_counts=True) for row in g_idx]
    if scheme.group_size is None and all(len(groups) == 1 for groups, _ in runs):
        return Sorting(scheme, k, None, g_idx[:, :1])

    # Smaller stored groups need less padding, but repeat their scales more often.
    group_bits = 8 * (scheme.scale_dtype.itemsize + scheme.has_zeros * scheme.zero_dtype.itemsize)

    def stored_k(size: int) -> int:
        return k + max(int((-counts[:-1] % size).sum()) for _, counts in runs)

    def bits(size: int) -> int:
        width = stored_k(size)
        return width * scheme.format.bits + -(-width // size) * group_bits

    limit = scheme.group_size or max(GROUP_SIZES)
    smaller = sorted((s for s in GROUP_SIZES if scheme.group_multiple <= s < limit), reverse=True)
    size = min([limit, *smaller], key=bits)
    width, places = stored_k(size), torch.arange(k, device="cpu")
    columns = g_idx.new_full((count, width), k, dtype=torch.int32)
    origins = g_idx.amax(1, keepdim=True).repeat(1, -(-width // size))
    for i, (groups, counts) in enumerate(runs):
        padding = -counts % size
        shifts = (padding.cumsum(0) - padding).repeat_interleave(counts)
        columns[i, places + shifts] = g_idx[i].argsort(stable=True).int()
        used = groups.repeat_interleave((counts + padding) // size)
        origins[i, : len(used)] = used
    unmoved = width == k and bool((columns == places).all())
    order = None if unmoved else Order(columns, k)
    return Sorting(replace(scheme, group_size=size), width, order, origins)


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
