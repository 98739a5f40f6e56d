"""What the parts of a kernel cost, for the model in estimate.py."""

from dataclasses import dataclass

SCHEDULERS = 4  # of an SM; each has its own tensor core


@dataclass(frozen=True)
class Costs:
    """They are in clocks unless said otherwise, and fitted on an H100: see docs/tuning.md."""

    wgmma_slowdown: float = 1.1  # against the tensor cores' nominal rate
    wgmma_issue: float = 150  # a warp's instructions in a round, apart from decoding
    wgmma_latency: float = 260  # of those instructions, for a warp alone
    wgmma_wait: float = 270  # more, if it waits for its wgmma after each round
    short_batch: float = 0.6  # how much decoding slows when few steps are decoded together
    wgmma8_slowdown: float = 1.29  # with 8-bit activations
    wgmma8_wait: float = 105  # for each group's sums
    wgmma8_issue: float = 140
    wgmma8_latency: float = 48
    token_scale: float = 2.2  # in instructions for each sum, if x has scales along K
    backward_decoding: float = 2  # how much it slows there, with its many narrow loads
    int8_slowdown: float = 1.06  # where sums stay in int32
    transposed_slowdown: float = 1.1
    transposed_issue: float = 130  # more for each warp and round
    transposed_share: float = 0.75  # what a byte of its weights counts in the L2's traffic
    mma_slowdown: float = 1.15
    mma_issue: float = 235
    mma_latency: float = 370
    ldmatrix: float = 2.4  # for each warp and token
    copy_bytes: float = 14  # that one warp moves in a clock with cp.async
    gather_bytes: float = 30  # and that the warps of an SM move, if they gather
    gathered: float = 0.0096  # that each such byte takes from the math warps
    l2_bytes: float = 21  # of weights that the L2 supplies in a clock, for each SM
    x_share: float = 0.27  # what a byte of x counts beside that: many SMs ask for it together
    memory_share: float = 1.05  # of the nominal bandwidth; the soft maximum takes some back
    weight_latency: float = 1500
    expert_latency: float = 3700  # the same for experts, whose tiles begin with a look-up
    x_latency: float = 530
    start: float = 3500  # of a CTA, until its first round
    store: float = 860  # for reducing and storing a tile
    store_directly: float = 1370  # the same, if its sums skip shared memory
    store_by_tma: float = 800  # or if TMA stores it
    staged: float = 0.023  # for each sum that is rounded into shared memory for that
    warp: float = 16  # for each math warp of an SM, once a tile
    cluster: float = 160  # for meeting the other CTAs
    workspace: float = 3700  # for meeting them in a workspace instead
    through_workspace: float = 0.045  # for each sum that is written there, or read
    partial: float = 0.1  # for each sum that is written to shared memory
    stored: float = 0.056  # for each that is stored
    stored_directly: float = 0.062  # for each byte of y, if sums skip shared memory
    shared_across: float = 0.25  # for each that crosses to another CTA
    overlap: float = 680  # saved if all of the next kernel finds room at once
    partial_overlap: float = 230  # or some of it
    sharpness: float = 4.2  # how nearly a round costs just its busiest resource
    issue_sharpness: float = 2.3  # the same for decoding against multiplying

    # No figure for tcgen05 was measured. These are counted from its instructions, and what it
    # shares with the other pipelines costs what it does on an H100.
    shared_bytes: float = 128  # that shared memory moves in a clock
    decoder_issue: float = 35  # a decoder warp's instructions in a round, apart from decoding
    decoder_latency: float = 200  # of its two waits, its loads and its stores
    promotion_issue: float = 30  # a math warp's instructions for a group, apart from its tokens
    promotion_latency: float = 100  # of its wait, and its first load
    turnaround: float = 500  # from an operand's last MMA until its stage is full again
    allocation: float = 500  # of tensor memory, or the first meeting of two CTAs
    few_math_warps: float = 2  # four warps store a tile, where the costs are for eight or more


COSTS = Costs()


def soft_max(sharpness: float, *terms: float) -> float:
    return float(sum([term**sharpness for term in terms]) ** (1 / sharpness))
