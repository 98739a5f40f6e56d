"""Divides a CTA's shared memory. The entry files, such as sm90.cuh, draw the map."""

from typing import NamedTuple

from packmul.kernels.gemm.config import Config

BARRIER_BYTES = 16  # for each stage: a full and an empty mbarrier
MIN_STAGES = 2  # one is filled while another is read

_MAX_STAGES = 16  # more would only lengthen the set-up of their barriers
_CHUNK_BYTES = 17 << 10  # of a persistent CTA's sums: 32 tokens of 128 channels, or 16 of 256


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


def plan_shared_memory(
    config: Config,
    x: CircularBuffer,
    weights: CircularBuffer,
    fixed: dict[str, int],
    budget: int,
    stores_directly: bool,
    chunk_step: int,
) -> SharedMemory:
    """Adds stages until `budget` bytes are spent. If even the fewest take more, returns those.

    `fixed` has the bytes of the "epilogue", of the decoder's "table" and the "pipeline"'s own.
    """
    row_bytes = 4 * config.channels + 16  # padded against bank conflicts
    chunk_tokens = config.tokens
    if config.persistent or stores_directly:
        fitting = _CHUNK_BYTES // (config.parts * row_bytes)
        sizes = range(chunk_step, fitting + 1, chunk_step)
        chunk_tokens = max((n for n in sizes if config.tokens % n == 0), default=chunk_step)
    sums_bytes = 0 if stores_directly else config.parts * chunk_tokens * row_bytes

    operands = [x, weights]
    costs = [each.stage_bytes + each.scale_bytes + BARRIER_BYTES for each in operands]
    free = budget - sum(fixed.values()) - sums_bytes * config.persistent - MIN_STAGES * sum(costs)
    while growing := [i for i in (0, 1) if costs[i] <= free and operands[i].stages < _MAX_STAGES]:
        i = min(growing, key=lambda i: operands[i].depth)
        operands[i] = operands[i]._replace(stages=operands[i].stages + 1)
        free -= costs[i]
    x, weights = operands

    areas, end = {}, 0
    for name, size in {
        "activations": x.stages * x.stage_bytes,  # first, as their swizzle needs most alignment
        "weights": weights.stages * weights.stage_bytes,
        "sums": sums_bytes,
        "epilogue": fixed["epilogue"],
        "table": fixed["table"],
        "x_scales": x.stages * x.scale_bytes,
        "barriers": BARRIER_BYTES * (x.stages + weights.stages),
        "pipeline": fixed["pipeline"],
    }.items():
        start = 0 if name == "sums" and not config.persistent else end  # over the stages
        areas[name], end = range(start, start + size), max(end, start + size)
    return SharedMemory(x, weights, chunk_tokens, row_bytes, areas, end)
