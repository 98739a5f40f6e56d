"""Divides a CTA's shared memory. The entry files, such as sm90.cuh, draw the map."""

from typing import Literal, NamedTuple

from packmul.kernels.gemm.config import Config

BARRIER_BYTES = 16  # for each stage: a full and an empty mbarrier
MIN_STAGES = 2  # one is filled while another is read

_MAX_STAGES = 16  # more would only lengthen the set-up of their barriers

Stores = Literal["sums", "direct", "tma"]
"""On its way to y a tile passes through shared memory as float32, not at all, or rounded."""


class CircularBuffer(NamedTuple):
    """The stages of one operand."""

    stage_bytes: int
    stage_k: int
    stages: int = MIN_STAGES
    scale_bytes: int = 0  # of one stage; they lie apart from it

    @property
    def depth(self) -> int:
        """How much of K all the stages hold."""
        return self.stages * self.stage_k


class SharedMemory(NamedTuple):
    activations: CircularBuffer
    weights: CircularBuffer
    chunk_tokens: int  # whose sums go to the epilogue at a time
    sums_row_bytes: int
    areas: dict[str, range]  # in bytes
    nbytes: int


def chunk_tokens(config: Config, stores: Stores, most_bytes: int, step: int) -> int:
    """Returns how many tokens' sums go to the epilogue at a time."""
    if stores != "direct" and not config.persistent:
        return config.tokens
    sizes = range(step, most_bytes // (config.parts * _sums_row_bytes(config)) + 1, step)
    return max((n for n in sizes if config.tokens % n == 0), default=step)


def _sums_row_bytes(config: Config) -> int:
    return 4 * config.channels + (64 if config.transposed else 16)  # padded against bank conflicts


def plan_shared_memory(
    config: Config,
    x: CircularBuffer,
    weights: CircularBuffer,
    fixed: dict[str, int],
    budget: int,
    stores: Stores,
    chunk_tokens: int,
) -> SharedMemory:
    """Adds stages until `budget` bytes are spent. If even the fewest take more, returns those.

    `fixed` has the bytes of the "epilogue", of the decoder's "table" and the "pipeline"'s own.
    """
    row_bytes = _sums_row_bytes(config)
    sums_bytes = config.parts * chunk_tokens * row_bytes * (stores == "sums")
    staging_bytes = 2 * config.tokens * config.channels * (stores == "tma")

    operands = [x, weights]
    costs = [each.stage_bytes + each.scale_bytes + BARRIER_BYTES for each in operands]
    free = budget - sum(fixed.values()) - MIN_STAGES * sum(costs)
    free -= (sums_bytes + staging_bytes) * config.persistent
    while growing := [i for i in (0, 1) if costs[i] <= free and operands[i].stages < _MAX_STAGES]:
        i = min(growing, key=lambda i: operands[i].depth)
        operands[i] = operands[i]._replace(stages=operands[i].stages + 1)
        free -= costs[i]
    x, weights = operands

    areas, end = {}, 0
    for name, size in {
        "activations": x.stages * x.stage_bytes,  # these two first, as a swizzle needs alignment
        "staging": staging_bytes * config.persistent,
        "weights": weights.stages * weights.stage_bytes,
        "sums": sums_bytes * config.persistent,
        "epilogue": fixed["epilogue"],
        "table": fixed["table"],
        "x_scales": x.stages * x.scale_bytes,
        "barriers": BARRIER_BYTES * (x.stages + weights.stages),
        "pipeline": fixed["pipeline"],
    }.items():
        areas[name], end = range(end, end + size), end + size
        if name == "sums" and not config.persistent:  # a CTA's only tile goes over its stages
            areas |= {"staging": range(staging_bytes), "sums": range(sums_bytes)}
            end = max(end, staging_bytes, sums_bytes)
    return SharedMemory(x, weights, chunk_tokens, row_bytes, areas, end)
