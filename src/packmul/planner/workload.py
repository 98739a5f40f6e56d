"""The tiles that a call falls into. For a grouped call it is a guess, as its routing is unknown."""

import functools
import math
import random
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from packmul.kernels.gemm.base import LENGTH_STEP
from packmul.kernels.moe.routing import Grouping

_MAX_DRAWS = 1 << 14
SKEW = 0.8  # the r-th most popular expert is chosen with a weight of r to the minus this


class Uneven(NamedTuple):
    totals: tuple[int, ...]  # entry i is the length of the i longest M-tiles' MMAs, in tokens
    matrices: int  # that are read

    @property
    def m_tiles(self) -> int:
        return len(self.totals) - 1

    def length(self, start: float, stop: float) -> float:
        """Returns the average length of the M-tiles between two shares of the list."""
        first, end = int(start * self.m_tiles), math.ceil(stop * self.m_tiles)
        return (self.totals[end] - self.totals[first]) / (end - first)


class Even(NamedTuple):
    m_tiles: int
    tokens: int
    matrices: int

    def length(self, start: float, stop: float) -> float:
        return self.tokens


Workload = Even | Uneven


@functools.lru_cache(maxsize=256)
def workloads(m: int, tile_tokens: int, grouping: Grouping | None) -> tuple[Workload, ...]:
    """Returns cases that are about equally likely."""
    if grouping is None:
        return (Even(-(-m // tile_tokens), tile_tokens, 1),)
    if not grouping.sorted:
        return (Even(m, 8, min(m, grouping.experts)),)
    return tuple(cut(rows, tile_tokens) for rows in _typical_rows(m, grouping.experts))


def cut(expert_rows: Sequence[int], tile_tokens: int) -> Uneven:
    """Cuts the rows of each expert into M-tiles, as sort.cuh does. Every expert has some."""
    step, lengths = min(tile_tokens, LENGTH_STEP), []
    for rows in expert_rows:
        m_tiles = -(-rows // tile_tokens)
        length = step * -(-rows // (m_tiles * step))
        last = rows - (m_tiles - 1) * length
        lengths += [length] * (m_tiles - 1) + [8 if last <= 8 else last + -last % step]
    return Uneven(tuple(accumulate(sorted(lengths, reverse=True), initial=0)), len(expert_rows))


@functools.lru_cache(maxsize=256)
def _typical_rows(m: int, experts: int) -> list[list[int]]:
    """Samples routings with equally and unequally popular experts. Few experts need more."""
    draws, generator, cases = min(m, _MAX_DRAWS), random.Random(0), []
    skewed = [rank**-SKEW for rank in range(1, experts + 1)]
    for popularity in (None, skewed) * (1 if experts > 32 else 2):
        chosen = Counter(generator.choices(range(experts), popularity, k=draws))
        cases.append([count * m // draws for count in chosen.values()])
    return cases
