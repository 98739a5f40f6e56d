"""Divides a block's shared memory between the rings, the staging area and the barriers."""

from dataclasses import dataclass
from typing import NamedTuple

from packmul.kernels.gemm.config import Config

MIN_SLOTS = 2  # one is filled while another is read
_MAX_SLOTS = 16  # more would only lengthen the set-up of their barriers
_BARRIER_BYTES = 16  # for each slot: full and empty
_STAGING_BYTES = 17 << 10  # of a persistent block: 32 tokens of 128 channels, or 16 of 256


class Ring(NamedTuple):
    slot_bytes: int
    slot_k: int
    slots: int = MIN_SLOTS
    scale_bytes: int = 0  # of a slot; they lie apart from the ring

    @property
    def nbytes(self) -> int:
        return self.slots * self.slot_bytes

    @property
    def depth(self) -> int:
        """How much of K the ring holds."""
        return self.slots * self.slot_k


@dataclass(frozen=True)
class MemoryMap:
    """Activations come first, since their swizzle needs the strictest alignment."""

    activations: Ring
    weights: Ring
    chunk_tokens: int  # that are staged at a time
    staging_row_bytes: int
    staging_bytes: int
    staging_overlays_rings: bool
    epilogue_bytes: int
    table_bytes: int  # the decoder's
    own_bytes: int  # the pipeline's

    @property
    def weights_offset(self) -> int:
        return self.activations.nbytes

    @property
    def staging_offset(self) -> int:
        return 0 if self.staging_overlays_rings else self._rings_end

    @property
    def epilogue_offset(self) -> int:
        return max(self._rings_end, self.staging_offset + self.staging_bytes)

    @property
    def table_offset(self) -> int:
        return self.epilogue_offset + self.epilogue_bytes

    @property
    def x_scales_offset(self) -> int:
        return self.table_offset + self.table_bytes

    @property
    def barriers_offset(self) -> int:
        return self.x_scales_offset + self.activations.slots * self.activations.scale_bytes

    @property
    def own_offset(self) -> int:
        return self.barriers_offset + _BARRIER_BYTES * (self.activations.slots + self.weights.slots)

    @property
    def nbytes(self) -> int:
        return self.own_offset + self.own_bytes

    @property
    def _rings_end(self) -> int:
        return self.activations.nbytes + self.weights.nbytes


def plan_memory(
    config: Config,
    activations: Ring,
    weights: Ring,
    epilogue_bytes: int,
    table_bytes: int,
    budget: int,
    direct: bool,
    own_bytes: int,
    chunk_step: int,
) -> MemoryMap:
    """Deepens the rings until `budget` bytes are spent. If even the least is more, returns that."""
    row_bytes = 4 * config.channels + 16  # padded against bank conflicts
    chunk_tokens = config.tokens
    if config.persistent or direct:
        fitting = _STAGING_BYTES // (config.parts * row_bytes)
        sizes = range(chunk_step, fitting + 1, chunk_step)
        chunk_tokens = max((n for n in sizes if config.tokens % n == 0), default=chunk_step)
    staging_bytes = 0 if direct else config.parts * chunk_tokens * row_bytes
    epilogue_bytes += -epilogue_bytes % 16

    rings = [activations, weights]
    costs = [ring.slot_bytes + ring.scale_bytes + _BARRIER_BYTES for ring in rings]
    reserved = (
        epilogue_bytes + table_bytes + own_bytes + (staging_bytes if config.persistent else 0)
    )
    free = budget - reserved - MIN_SLOTS * sum(costs)
    slots = [MIN_SLOTS, MIN_SLOTS]
    while growing := [i for i in (0, 1) if costs[i] <= free and slots[i] < _MAX_SLOTS]:
        shallowest = min(growing, key=lambda i: slots[i] * rings[i].slot_k)
        slots[shallowest] += 1
        free -= costs[shallowest]
    return MemoryMap(
        activations._replace(slots=slots[0]),
        weights._replace(slots=slots[1]),
        chunk_tokens,
        row_bytes,
        staging_bytes,
        staging_overlays_rings=not config.persistent,
        epilogue_bytes=epilogue_bytes,
        table_bytes=table_bytes,
        own_bytes=own_bytes,
    )
