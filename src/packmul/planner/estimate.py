"""A small model of how long a call takes.

Blocks run in waves. In each *round* of a wave every math warp takes its records for one block of
K, and the round lasts as long as its busiest resource needs: the warp schedulers, one warp's own
chain of instructions, shared memory, the L2, memory, or the latency of the ring.
"""

from dataclasses import dataclass

from packmul.kernels import Kernel, UnpackKernel
from packmul.kernels.decoder import decoder_instructions
from packmul.layouts.records import BLOCK_K, STRIP_CHANNELS, Record
from packmul.planner.request import Request

_SCHEDULERS = 4  # of an SM; each has its own tensor core
_SHARED_BYTES_PER_CLOCK = 128


@dataclass(frozen=True)
class Costs:
    wgmma_slowdown: float = 1.05
    wgmma_issue: float = 130
    wgmma_latency: float = 200
    mma_slowdown: float = 1.0
    mma_issue: float = 60
    mma_warp_issue: float = 40
    mma_latency: float = 300
    shared_slowdown: float = 1.0
    copy_bytes: float = 20
    short_batch: float = 30
    sm_bytes: float = 80
    l2_bytes: float = 35
    memory_share: float = 0.96
    ring_latency: float = 1200
    finish: float = 200
    finish_element: float = 0.2
    persistent_element: float = 0.15
    part_element: float = 0.1
    cluster: float = 200
    cluster_element: float = 0.14
    start: float = 1000
    launch: float = 4400
    overlap: float = 1000
    crowding: float = 0.2
    sharpness: float = 4
    issue_sharpness: float = 3


def estimate(kernel: Kernel | UnpackKernel, request: Request, costs: Costs = Costs()) -> float:
    if isinstance(kernel, UnpackKernel):
        return _scratch_seconds(kernel, request)
    config, hardware, memory = kernel.config, kernel.hardware, kernel.memory
    m, n = request.m, request.n
    p = costs.sharpness

    def smax(p: float, *terms: float) -> float:
        return float(sum([term**p for term in terms]) ** (1 / p))

    blocks = kernel.tiles(m, n) * config.split
    sms = hardware.clusters(config.split) * config.split
    rounds = -(-request.k_blocks // (config.split * config.parts))
    products = max(8, config.tokens) * STRIP_CHANNELS * BLOCK_K * _SCHEDULERS
    decode = decoder_instructions(kernel.types.scheme, kernel.types.x, not config.scale_sums)
    weight_bytes = memory.weights.slot_bytes
    x_bytes = 2 * min(m, config.tokens) * BLOCK_K * config.parts
    if config.pipeline == "wgmma":
        tensor = products / hardware.tensor_rate * costs.wgmma_slowdown
        warp = config.strips * smax(costs.issue_sharpness, tensor, decode + costs.wgmma_issue)
        warp += costs.short_batch * (kernel.batch_steps == 1)
        chain = costs.wgmma_latency + config.strips * (tensor + decode)
        shared = copy = 0.0
    else:
        tensor = products / hardware.mma_rate * costs.mma_slowdown
        warp = costs.mma_warp_issue + config.strips * smax(
            costs.issue_sharpness, tensor, decode + costs.mma_issue
        )
        chain = costs.mma_latency + config.strips * (tensor + decode)
        shared = costs.shared_slowdown * kernel.math_warps * 2 * max(8, config.tokens)
        copy = max(x_bytes, 0 if hardware.has_bulk_copies else weight_bytes) / costs.copy_bytes
    token_tiles = -(-m // config.tokens)
    memory_bytes = costs.memory_share * hardware.memory_bytes_per_s / hardware.clock_hz
    elements = config.tokens * config.channels
    finish = costs.finish + elements * (
        (costs.persistent_element if config.persistent else costs.finish_element / config.split)
        + costs.part_element * (config.parts - 1)
    )
    if config.split > 1:
        finish += costs.cluster * config.split + costs.cluster_element * elements
    if not config.persistent:
        finish += costs.start
    depth = min(memory.weights.depth, memory.activations.depth) / (BLOCK_K * config.parts)
    channel_bytes = kernel.record.nbytes * config.parts * n / STRIP_CHANNELS / kernel.tiles(m, n)
    round_bytes = weight_bytes + x_bytes

    def wave(count: int) -> float:
        resident = -(-count // sms)
        crowd = resident + costs.crowding * (config.split > 2 and resident < config.occupancy)
        warps = -(-resident * kernel.math_warps // _SCHEDULERS) * crowd / resident
        one = smax(
            p,
            max(warps * warp, chain),
            resident * shared,
            copy,
            resident * round_bytes / costs.sm_bytes,
            count * round_bytes / (costs.l2_bytes * hardware.sms),
            count * channel_bytes / memory_bytes,
            costs.ring_latency / depth,
        )
        return rounds * one + finish

    full, rest = divmod(blocks, sms * config.occupancy)
    clocks = full * wave(sms * config.occupancy) + (wave(rest) if rest else 0)
    clocks += costs.launch + config.persistent * costs.start
    clocks -= costs.overlap * (2 * blocks <= hardware.sms * config.occupancy)
    return clocks / hardware.clock_hz


def _scratch_seconds(kernel: UnpackKernel, request: Request) -> float:
    config, hardware, (m, n, k) = kernel.config, kernel.hardware, request[2:5]
    launches = -(-n // config.channels) * (1 + 2 * -(-m // config.tokens))
    moved = (
        n * k * (Record(kernel.types.scheme).nbytes / (STRIP_CHANNELS * BLOCK_K) + 2) + 8 * m * n
    )
    products = 0.8 * hardware.tensor_rate * hardware.sms * hardware.clock_hz
    memory = 0.8 * hardware.memory_bytes_per_s
    return 3e-6 * launches + moved / memory + max(m * n * k / products, 2 * n * k / memory)
