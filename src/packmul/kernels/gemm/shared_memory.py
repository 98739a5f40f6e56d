"""Divides a CTA's shared memory. The entry files, such as sm90.cuh, draw the map."""

from dataclasses import dataclass
from typing import NamedTuple

from packmul.kernels.gemm.config import Config

BARRIER_BYTES = 16  # for each stage: a full and an empty mbarrier
MIN_STAGES = 2  # one is filled while another is read

_MAX_STAGES = 16  # more would only lengthen the set-up of their barriers
_CHUNK_BYTES = 17 << 10  # of a persistent CTA's sums: 32 tokens of 128 channels, or 16 of 256


class CircularBuffer(NamedTuple):
    """The circular buffer of one operand."""

    stage_bytes: int
    stage_k: int
    stages: int = MIN_STAGES
    scale_bytes: int = 0  # of one stage; they lie apart from it

    @property
    def nbytes(self) -> int:
        return self.stages * self.stage_bytes

    @property
    def depth(self) -> int:
        """How much of K all the stages hold."""
        return self.stages * self.stage_k


@dataclass(frozen=True)
class SharedMemory:
    """Activations come first, since their swizzle needs the strictest alignment."""

    activations: CircularBuffer
    weights: CircularBuffer
    chunk_tokens: int  # whose sums go to the epilogue at a time
    sums_row_bytes: int
    sums_bytes: int
    sums_overlay_stages: bool
    epilogue_bytes: int
    table_bytes: int  # the decoder's
    own_bytes: int  # the pipeline's

    @property
    def weights_offset(self) -> int:
        return self.activations.nbytes

    @property
    def sums_offset(self) -> int:
        return 0 if self.sums_overlay_stages else self._stages_end

    @property
    def epilogue_offset(self) -> int:
        return max(self._stages_end, self.sums_offset + self.sums_bytes)

    @property
    def table_offset(self) -> int:
        return self.epilogue_offset + self.epilogue_bytes

    @property
    def x_scales_offset(self) -> int:
        return self.table_offset + self.table_bytes

    @property
    def barriers_offset(self) -> int:
        return self.x_scales_offset + self.activations.stages * self.activations.scale_bytes

    @property
    def own_offset(self) -> int:
        return self.barriers_offset + BARRIER_BYTES * (
            self.activations.stages + self.weights.stages
        )

    @property
    def nbytes(self) -> int:
        return self.own_offset + self.own_bytes

    @property
    def _stages_end(self) -> int:
        return self.activations.nbytes + self.weights.nbytes


def plan_shared_memory(
    config: Config,
    activations: CircularBuffer,
    weights: CircularBuffer,
    *,
    epilogue_bytes: int,
    table_bytes: int,
    own_bytes: int,
    budget: int,
    stores_directly: bool,
    chunk_step: int,
) -> SharedMemory:
    """Adds stages until `budget` bytes are spent. If even the fewest take more, returns those."""
    row_bytes = 4 * config.channels + 16  # padded against bank conflicts
    chunk_tokens = config.tokens
    if config.persistent or stores_directly:
        fitting = _CHUNK_BYTES // (config.parts * row_bytes)
        sizes = range(chunk_step, fitting + 1, chunk_step)
        chunk_tokens = max((n for n in sizes if config.tokens % n == 0), default=chunk_step)
    sums_bytes = 0 if stores_directly else config.parts * chunk_tokens * row_bytes
    epilogue_bytes += -epilogue_bytes % 16

    operands = [activations, weights]
    costs = [each.stage_bytes + each.scale_bytes + BARRIER_BYTES for each in operands]
    reserved = epilogue_bytes + table_bytes + own_bytes + (sums_bytes if config.persistent else 0)
    free = budget - reserved - MIN_STAGES * sum(costs)
    counts = [MIN_STAGES, MIN_STAGES]
    while growing := [i for i in (0, 1) if costs[i] <= free and counts[i] < _MAX_STAGES]:
        shallowest = min(growing, key=lambda i: counts[i] * operands[i].stage_k)
        counts[shallowest] += 1
        free -= costs[shallowest]
    return SharedMemory(
        activations._replace(stages=counts[0]),
        weights._replace(stages=counts[1]),
        chunk_tokens,
        row_bytes,
        sums_bytes,
        sums_overlay_stages=not config.persistent,
        epilogue_bytes=epilogue_bytes,
        table_bytes=table_bytes,
        own_bytes=own_bytes,
    )
