"""The tiles that a call falls into. For a grouped call it is a guess, as its routing is unknown."""

import functools
import random
from collections import Counter
from typing import NamedTuple

from packmul.kernels.kernel import LENGTH_STEP
from packmul.kernels.routing import Grouping

_MAX_DRAWS = 1 << 15


class Workload(NamedTuple):
    pieces: int
    length: float  # of a piece's MMAs, in tokens, on average
    matrices: int  # that are read


@functools.lru_cache(maxsize=4096)
def workloads(m: int, tile_tokens: int, grouping: Grouping | None) -> tuple[Workload, ...]:
    """Cases that are about equally likely."""
    if grouping is None:
        return (Workload(-(-m // tile_tokens), tile_tokens, 1),)
    if not grouping.sorted:
        return (Workload(m, 8, min(m, grouping.experts)),)
    return tuple(_cut(rows, tile_tokens) for rows in _typical_rows(m, grouping.experts))


@functools.lru_cache(maxsize=256)
def _typical_rows(m: int, experts: int) -> list[Counter[int]]:
    """How many experts have so many rows: if all are equally popular, and if by Zipf's law."""
    draws, cases = min(m, _MAX_DRAWS), []
    for popularity in (None, [1 / rank for rank in range(1, experts + 1)]):
        chosen = Counter(random.Random(0).choices(range(experts), popularity, k=draws))
        cases.append(Counter(count * m // draws for count in chosen.values()))
    return cases


def _cut(experts_by_rows: Counter[int], tile_tokens: int) -> Workload:
    """As sort.cuh does."""
    pieces = length = 0
    for rows, experts in experts_by_rows.items():
        pieces += experts * -(-rows // tile_tokens)
        length += experts * (rows + -rows % (8 if rows <= 8 else min(tile_tokens, LENGTH_STEP)))
    return Workload(pieces, length / pieces, experts_by_rows.total())
