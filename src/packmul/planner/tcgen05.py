"""The candidates of the tcgen05 pipeline, and how long they take.

No figure here was measured on Blackwell. What the pipeline shares with the others costs what it
does on an H100, and the rest is counted from its instructions.
"""

from collections.abc import Iterator
from dataclasses import replace

from packmul.hardware import TCGEN05, Hardware
from packmul.kernels import Config
from packmul.kernels.gemm.sm100 import CHANNELS, DECODER_WARPS, STRIPS, TOKEN_STEP, Tcgen05Kernel
from packmul.layouts.tiles import MMA_CHANNELS, TILE_K
from packmul.planner.costs import SCHEDULERS, Costs, soft_max
from packmul.planner.request import Request
from packmul.planner.workload import Workload

SMALLEST = Config("tcgen05", TOKEN_STEP, CHANNELS, STRIPS, persistent=True)
LONG_TILES = (192, 256)  # for experts too, as one main loop serves all lengths

_OVERLAPPED_TOKENS = 192  # the most for which tensor memory holds two tiles and 16-bit operands
_SHARED_BYTES = 128  # that shared memory moves in a clock
_DECODER_ISSUE = 35  # a warp's instructions in a round, apart from decoding
_DECODER_LATENCY = 200  # of its two waits, its loads and its stores
_PROMOTION_ISSUE = 30  # a math warp's instructions for a group, apart from its tokens
_PROMOTION_LATENCY = 100  # of its wait, and its first load
_TURNAROUND = 500  # from an operand's last MMA until its stage is full again
_ALLOCATION = 500  # of tensor memory, or the first meeting of two CTAs
_FEW_MATH_WARPS = 2  # four warps store a tile, where the costs are for eight or more


def configs(hardware: Hardware, tokens: int) -> Iterator[Config]:
    """Yields the configurations for tiles of at least so many tokens."""
    if TCGEN05 not in hardware.unproven:
        return
    alone, paired = (tokens + -tokens % step for step in (TOKEN_STEP, 2 * TOKEN_STEP))
    persistent = [Config("tcgen05", alone, CHANNELS, STRIPS, persistent=True)]
    if tokens >= 64:
        persistent.append(Config("tcgen05", paired, CHANNELS, STRIPS, persistent=True, paired=True))
    yield from persistent
    if tokens > _OVERLAPPED_TOKENS:
        yield from (replace(config, via_shared=True) for config in persistent)
    for split in (2, 3, 4):
        yield Config("tcgen05", alone, CHANNELS, STRIPS, split=split)


def call_clocks(kernel: Tcgen05Kernel, request: Request, work: Workload, costs: Costs) -> float:
    config = kernel.config
    ctas = kernel.tiles(work.m_tiles, request.n) * config.split
    room = kernel.hardware.clusters(config.cluster) * config.cluster
    full_waves, rest = divmod(ctas, room)
    rounds, share = -(-request.k_tiles // config.split), 1 - rest / ctas
    per_sum = costs.partial + costs.stored / config.split
    per_sum += costs.shared_across * (1 - 1 / config.split)
    start = costs.start + _ALLOCATION * config.cta_group + costs.cluster * (config.split > 1)
    overlaps = kernel.overlaps_tiles

    clocks = store = 0.0
    for waves, size, span in ((full_waves, room, (0, share)), (1, rest, (share, 1))):
        if waves and size:
            tokens = max(work.length(*span), kernel.token_step)
            loop = rounds * _round_clocks(kernel, request, work, tokens, size, costs)
            store = costs.store + _FEW_MATH_WARPS * per_sum * tokens * CHANNELS
            wave = max(loop, store) if overlaps else loop + store
            clocks += waves * (wave if config.persistent else wave + start)
    return clocks + start * config.persistent + store * overlaps


def _round_clocks(
    kernel: Tcgen05Kernel,
    request: Request,
    work: Workload,
    tokens: float,
    ctas: int,
    costs: Costs,
) -> float:
    """Returns the clocks of one k-tile, while so many CTAs run."""
    hardware, memory, types = kernel.hardware, kernel.memory, kernel.types
    multiply = tokens * CHANNELS * TILE_K * types.x_bits / 16 / hardware.tensor_rate
    weight_bytes = memory.weights.stage_bytes
    x_bytes = tokens / kernel.config.cta_group * TILE_K * types.x_bits / 8
    latency = costs.expert_latency if types.grouped else costs.weight_latency
    # Tiles of the same channels share their weights through the L2.
    new_bytes = kernel.weight_tile.nbytes * request.n / MMA_CHANNELS
    new_bytes *= work.matrices / kernel.tiles(work.m_tiles, request.n)
    promote = promote_latency = 0.0
    if kernel.scales_sums:  # a thread has a sum for each token, and loads eight at a time
        operations = 1 / 8 + (2 + 1 / 8 if types.x_scales == "block" else 1)
        promote = kernel.weight_tile.groups * (operations * tokens + _PROMOTION_ISSUE)
        promote_latency = promote + kernel.weight_tile.groups * _PROMOTION_LATENCY
    shared_bytes = weight_bytes + x_bytes + kernel.shared_operand_bytes
    return soft_max(
        costs.sharpness,
        multiply,
        (kernel.decoder.instructions + _DECODER_ISSUE) * DECODER_WARPS / SCHEDULERS + promote,
        promote_latency,
        kernel.decoder.instructions + _DECODER_LATENCY,
        _TURNAROUND / (kernel.tensor_memory.operand_stages - 1),
        2 * shared_bytes / _SHARED_BYTES,  # each is written and read once
        types.gathers * x_bytes / costs.gather_bytes,
        ctas * (weight_bytes + costs.x_share * x_bytes) / (costs.l2_bytes * hardware.sms),
        ctas * new_bytes * hardware.clock_hz / (costs.memory_share * hardware.memory_bytes_per_s),
        latency / memory.weights.stages,
        costs.x_latency * TILE_K / memory.activations.depth,
    )
