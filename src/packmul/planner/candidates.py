"""The configurations worth considering."""

import contextlib
import functools
from collections.abc import Iterator
from itertools import product

from packmul.hardware import Hardware
from packmul.kernels import Config, Infeasible, Kernel, Types, UnpackKernel, describe
from packmul.layouts.records import BLOCK_K
from packmul.planner.request import Request

Candidate = Kernel | UnpackKernel

_SCRATCH_BYTES = 128 << 20  # for the decoded weights, and again for their sums
_SCRATCH_CHANNELS = 8192
_SCRATCH_MIN_TOKENS = 128

TOKEN_TILES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256)


def token_tiles(m: int) -> list[int]:
    """The smallest tile that covers `m` tokens in each number of pieces that could pay."""
    covering = {
        next((tile for tile in TOKEN_TILES if tile * pieces >= m), TOKEN_TILES[-1])
        for pieces in range(1, min(-(-m // 16), 8 + m // 96) + 1)
    }
    return sorted(covering | {tile for tile in (32, 64, 128) if tile < m})


def candidates(request: Request) -> list[Candidate]:
    return [
        kernel
        for tokens in {*token_tiles(request.m), *([8] if request.m < 8 else [])}
        for kernel in _feasible(request.hardware, request.types, tokens)
        if kernel.config.split <= request.k_blocks
    ] + _scratch(request)


def _scratch(request: Request) -> list[Candidate]:
    fitting = _SCRATCH_BYTES // (2 * request.k_blocks * BLOCK_K)
    channels = min(_SCRATCH_CHANNELS, fitting // 256 * 256)
    if request.m >= _SCRATCH_MIN_TOKENS and channels:
        with contextlib.suppress(Infeasible):
            config = Config("cublas", _SCRATCH_BYTES // (4 * _SCRATCH_CHANNELS), channels)
            return [describe(config, request.types, request.hardware)]
    return []


@functools.cache
def _feasible(hardware: Hardware, types: Types, tokens: int) -> tuple[Candidate, ...]:
    kernels = []
    for config in (*_mma_configs(hardware, types, tokens), *_wgmma_configs(hardware, tokens)):
        with contextlib.suppress(Infeasible):
            kernels.append(describe(config, types, hardware))
    return tuple(kernels)


def _mma_configs(hardware: Hardware, types: Types, tokens: int) -> Iterator[Config]:
    if hardware.has_wgmma and tokens > 8 and not types.wide_scales:
        return
    for warps, strips, parts, split, occupancy in product(
        (1, 2, 3, 4, 5, 6, 7, 8, 12, 14), (1, 2, 4), (1, 2, 4), (1, 2, 4, 8), (1, 2)
    ):
        if 4 <= warps * parts <= 16:
            channels = 16 * warps * strips
            yield Config(
                "mma", tokens, channels, strips, parts, split, occupancy, False, types.wide_scales
            )


def _wgmma_configs(hardware: Hardware, tokens: int) -> Iterator[Config]:
    for warpgroups, parts, split, occupancy in product(
        range(1, 8), (1, 2), (1, 2, 3, 4, 6, 8), (1, 2)
    ):
        if parts == 1 or warpgroups <= 3:
            yield Config("wgmma", tokens, 64 * warpgroups, 1, parts, split, occupancy)
        if parts == split == 1:
            yield Config("wgmma", tokens, 64 * warpgroups, 1, 1, 1, occupancy, persistent=True)
