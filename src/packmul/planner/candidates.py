"""The configurations worth considering."""

import contextlib
import functools
import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import torch

from packmul.hardware import TCGEN05, Hardware
from packmul.kernels import Config, Infeasible, Kernel, Types, UnpackKernel, describe
from packmul.kernels.gemm import sm100
from packmul.kernels.gemm.cublas import SCRATCH_BYTES
from packmul.kernels.moe.routing import max_m_tiles
from packmul.layouts.tiles import TILE_K
from packmul.planner.request import Request

Candidate = Kernel | UnpackKernel

_SCRATCH_CHANNELS = 8192
_SCRATCH_MIN_TOKENS = 128
# A decoded weight is 4.5 bytes of traffic, and a token 2 operations. At an H100's 3 TB/s and
# 700 TFLOPS, a matrix takes as long to decode as to multiply by about this many tokens.
_DECODING_TOKENS = 512
_MIN_ROUNDS = 4

TOKEN_TILES = (8, 16, 24, 32, 48, 64, 80, 96, 112, 128, 144, 160, 176, 192, 256)
_GROUPED_TILES = (16, 32, 64, 96, 128, 160)  # longer ones gain little, and take 10 s to compile
_LONG_TILES = (192, 256)  # experts have them too, where a few main loops serve all lengths
_OVERLAPPED_TOKENS = 192  # the most for which tensor memory holds two tiles and 16-bit operands


def _token_tiles(request: Request) -> list[int]:
    m, grouping = request.m, request.grouping
    if grouping is not None and not grouping.sorted:
        return [8]
    if grouping is not None:  # from an average expert's rows to a busy one's
        average = m / grouping.experts
        has_few_loops = request.types.backward or request.hardware.offers(TCGEN05)
        tiles = _GROUPED_TILES + _LONG_TILES * has_few_loops
        fitting = [tile for tile in tiles if min(average, 64) <= tile < 2 * m + 16]
        return [tile for tile in fitting if tile <= max(16 * average, 32)]
    # For each number of M-tiles, the smallest tile that covers the tokens in so many.
    smallest = {-(-m // tile): tile for tile in reversed(TOKEN_TILES)}
    # Every M-tile decodes the weights again, so many small ones never pay.
    return sorted(tile for m_tiles, tile in smallest.items() if m_tiles <= tile // 8 or tile >= 64)


def candidates(request: Request) -> list[Candidate]:
    return [
        kernel
        for tokens in _token_tiles(request)
        for kernel in _feasible(request.hardware, request.types, tokens)
        if _suits_k(kernel.config, request) and _suits_tiles(kernel, request)
    ] + [*_transposed(request), *_scratch(request)]


def _suits_k(config: Config, request: Request) -> bool:
    """An expert's K is often so short that adding up its parts costs more than they save."""
    ways = config.parts * config.split
    if request.grouping is not None and config.pipeline == "wgmma" and ways > 1:
        return _MIN_ROUNDS * ways <= request.k_tiles
    return config.split <= request.k_tiles


def _suits_tiles(kernel: Candidate, request: Request) -> bool:
    """A workspace is for filling the GPU once or twice, which also keeps it small."""
    config = kernel.config
    if not config.workspace or isinstance(kernel, UnpackKernel):
        return True
    m_tiles = max_m_tiles(request.m, config.tokens, request.grouping)
    return kernel.tiles(m_tiles, request.n) * config.split <= 2 * kernel.wave_ctas


def _transposed(request: Request) -> Iterator[Candidate]:
    """Two warpgroups of 64 tokens each take turns on the tensor cores."""
    rows = request.m / (request.grouping.experts if request.grouping else 1)
    for channels in (128, 192, 256) if rows > 64 else ():
        alone = Config("wgmma", 128, channels, transposed=True)
        for config in alone, replace(alone, split=2), replace(alone, persistent=True):
            with contextlib.suppress(Infeasible):
                if _suits_k(config, request):
                    yield describe(config, request.types, request.hardware)


def _scratch(request: Request) -> list[Candidate]:
    fitting = SCRATCH_BYTES // (2 * request.k_tiles * TILE_K)
    channels = min(_SCRATCH_CHANNELS, fitting // 256 * 256)
    tokens = SCRATCH_BYTES // (4 * _SCRATCH_CHANNELS)
    if (grouping := request.grouping) is not None:
        # About `experts + m / tokens` M-tiles each take the time of `_DECODING_TOKENS + tokens`.
        best = math.sqrt(_DECODING_TOKENS * request.m / grouping.experts)
        tokens = min(tokens, 8 * math.ceil(best / 8))
    if request.m >= _SCRATCH_MIN_TOKENS and channels:
        with contextlib.suppress(Infeasible):
            return [describe(Config("cublas", tokens, channels), request.types, request.hardware)]
    return []


@functools.cache
def _feasible(hardware: Hardware, types: Types, tokens: int) -> tuple[Candidate, ...]:
    kernels = []
    for config in (
        *_mma_configs(hardware, types, tokens),
        *_wgmma_configs(types, tokens),
        *_tcgen05_configs(hardware, tokens),
    ):
        with contextlib.suppress(Infeasible):
            kernels.append(describe(config, types, hardware))
    return tuple(kernel for kernel in kernels if not _is_cramped(kernel))


def _is_cramped(kernel: Candidate) -> bool:
    """Tells whether it may spill, or pays for a second CTA with too few stages to hide a load."""
    if not isinstance(kernel, Kernel):
        return False
    stages = min(kernel.memory.weights.stages, kernel.memory.activations.stages)
    return kernel.may_spill or (kernel.config.occupancy > 1 and stages < 3)


def _mma_configs(hardware: Hardware, types: Types, tokens: int) -> Iterator[Config]:
    # On an H100, wgmma is within 0.1% of the better pipeline on average, even for one token.
    needs_scale_sums = types.needs_scale_sums and not types.x_scales
    if hardware.has_wgmma and not needs_scale_sums and not types.is_block_scaled:
        return
    name = "mma_scaled" if types.is_block_scaled and hardware.has_block_scaled_mma else "mma"
    # In bf16 a weight's scale comes free with its decoding.
    may_gain = tokens == 8 and types.x == torch.float16
    ways = (True,) if needs_scale_sums else (False, True) if may_gain else (False,)
    splits = (1, 2, 4) if hardware.has_tma else (1, 2, 3, 4, 6, 8)
    for warps, strips, parts, split, occupancy, scale_sums in product(
        (1, 2, 3, 4, 6, 7, 8, 14), (1, 2, 4), (1, 2, 4, 8), splits, (1, 2), ways
    ):
        channels, workspace = 16 * warps * strips, split > 1 and not hardware.has_tma
        # Narrower tiles fill the GPU by themselves, unless the weight is tiny.
        fills = channels >= 32 or not workspace
        # Many weights have a multiple of seven m16 tiles. Seven warps alone would idle a scheduler.
        if 4 <= warps * parts <= 16 and fills and (warps % 7 or warps * parts * split == 14):
            config = Config(name, tokens, channels, strips, parts, split, occupancy)
            yield replace(config, scale_sums=scale_sums, workspace=workspace)
            if name == "mma_scaled" and parts == split == 1 and (tokens > 64 or types.grouped):
                yield replace(config, persistent=True)


def _wgmma_configs(types: Types, tokens: int) -> Iterator[Config]:
    for channels, occupancy in product(range(64, 449, 64), (1, 2)):
        # When calls overlap, two CTAs of one kernel may land on one SM. On an H100 that costs
        # wide tiles up to 20%, and it is the rule for clusters of 3.
        if occupancy == 2 and channels > 192:
            continue
        splits = (1, 2, 3, 4, 6) if occupancy == 1 else (1, 2, 4, 6)
        part_counts = (
            (1, 2, 4) if channels == 64 and types.grouped else (1, 2)[: 1 + (channels <= 128)]
        )
        for parts, split in product(part_counts, splits):
            yield Config("wgmma", tokens, channels, parts=parts, split=split, occupancy=occupancy)
        if tokens > 64 or types.grouped:
            yield Config("wgmma", tokens, channels, occupancy=occupancy, persistent=True)


def _tcgen05_configs(hardware: Hardware, tokens: int) -> Iterator[Config]:
    if TCGEN05 not in hardware.unproven:
        return
    alone = replace(sm100.SMALLEST, tokens=tokens + -tokens % sm100.TOKEN_STEP)
    paired = replace(alone, tokens=tokens + -tokens % (2 * sm100.TOKEN_STEP), paired=True)
    persistent = [alone, paired] if tokens >= 64 else [alone]
    yield from persistent
    if tokens > _OVERLAPPED_TOKENS:
        yield from (replace(config, via_shared=True) for config in persistent)
    yield from (replace(alone, persistent=False, split=split) for split in (2, 3, 4))
