"""The configurations worth considering."""

import contextlib
import functools
from collections.abc import Iterator
from itertools import product

from packmul.hardware import Hardware
from packmul.kernels import Config, Infeasible, Kernel, Types, describe

TOKEN_TILES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 80, 96, 128, 160, 192, 256)


def token_tiles(m: int) -> list[int]:
    """The smallest tile that covers `m` tokens in one, two or three pieces, and the large ones."""
    covering = {
        next((tile for tile in TOKEN_TILES if tile * pieces >= m), TOKEN_TILES[-1])
        for pieces in ((1,) if m <= 16 else (1, 2, 3))
    }
    return sorted(covering | {tile for tile in (32, 64, 128, 192) if tile < m})


@functools.cache
def candidates(hardware: Hardware, types: Types, tokens: int) -> tuple[Kernel, ...]:
    kernels = []
    for config in (*_mma_configs(hardware, types, tokens), *_wgmma_configs(hardware, tokens)):
        with contextlib.suppress(Infeasible):
            kernels.append(describe(config, types, hardware))
    return tuple(kernels)


def _mma_configs(hardware: Hardware, types: Types, tokens: int) -> Iterator[Config]:
    scale_sums = tokens <= 16 or types.wide_scales
    for (warps, parts), strips, split, occupancy in product(
        ((1, 8), (2, 4), (4, 2), (8, 1), (1, 4), (2, 2), (4, 1)), (1, 2, 3, 4), (1, 2), (1, 2)
    ):
        yield Config(
            "mma", tokens, 16 * warps * strips, strips, parts, split, occupancy, False, scale_sums
        )


def _wgmma_configs(hardware: Hardware, tokens: int) -> Iterator[Config]:
    for warpgroups, strips, split, occupancy in product((1, 2, 3), (1, 2), (1, 2, 4), (1, 2)):
        channels = 64 * warpgroups * strips
        yield Config("wgmma", tokens, channels, strips, 1, split, occupancy)
        if split == 1:
            yield Config("wgmma", tokens, channels, strips, 1, 1, occupancy, persistent=True)
