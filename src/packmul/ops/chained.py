"""A matmul in a chain of short ones, as in a decode step, where how they share the SMs matters.

Under PDL, a kernel's CTAs land wherever there is room while the one before it still runs. The
planner judges a matmul by itself, so this amends its choice. The figures are an H100's, for a layer
of Llama-3-8B in int4, which takes about 45 us for one token.
"""

import contextlib
from dataclasses import replace
from typing import Any, NamedTuple

from packmul import planner
from packmul.kernels import Config, Infeasible, Kernel, describe
from packmul.kernels.epilogue.traced import FusedEpilogue
from packmul.kernels.launch import Recipe
from packmul.layouts.tiles import MMA_CHANNELS
from packmul.ops.matmul import LinearCall
from packmul.ops.prepared import Choose

_FILLING_SECONDS = 3e-6  # that gate and up lose with CTAs that leave no room for their neighbours
_SHORT_BYTES = 96 << 10  # of weights for one CTA
_LEAST_STAGES = 4


class ChainedCall(NamedTuple):
    """Records a `LinearCall` with a kernel and a launch that suit its neighbours.

    A short matmul has little left to load once it starts, so it lets the next kernel in at once.
    That saves 1.5 us after o.

    A long one is spread over the SMs. Otherwise down would take 14.5 us, and not 9.5.
    """

    call: LinearCall

    def record(self, recipe: Recipe, choose: Choose, *inputs: Any) -> None:
        long: list[planner.Candidate] = []

        def choose_amended(request: planner.Request, _: str | None) -> planner.Candidate:
            request, config, spreads = _amend(request.bucketed())
            kernel = choose(request, config)
            if spreads:
                long.append(kernel)
            return kernel

        self.call.record(recipe, choose_amended, *inputs)
        for kernel in long:
            recipe.spread(kernel)


def is_long(kernel: planner.Candidate, k_tiles: int) -> bool:
    """Tells whether a CTA has more weights than it can load while the kernel before it runs."""
    if not isinstance(kernel, Kernel):
        return False
    tiles = kernel.config.channels // MMA_CHANNELS * k_tiles / kernel.config.split
    return tiles * kernel.weight_tile.nbytes > _SHORT_BYTES


def _amend(request: planner.Request) -> tuple[planner.Request, str | None, bool]:
    """Returns what to ask for, a config in place of the planner's own, and whether it is long."""
    best, epilogue = planner.favourite(request), request.types.epilogue
    is_tuned = best is not planner.ranking(request)[0]
    if is_tuned or not request.hardware.has_tma or not isinstance(best, Kernel):
        return request, None, False
    kernel = _leaving_room(best, request)
    if long := is_long(kernel, request.k_tiles):
        kernel = _with_two_strips(kernel, request)
    elif isinstance(epilogue, FusedEpilogue):
        types = request.types._replace(epilogue=replace(epilogue, releases_early=True))
        request = request._replace(types=types)
    return request, None if kernel is best else str(kernel.config), long


def _leaving_room(best: Kernel, request: planner.Request) -> Kernel:
    """Prefers a kernel of which two CTAs fit an SM, so that one can load while another works."""
    limit = planner.estimate(best, request) + _FILLING_SECONDS
    for kernel in planner.ranking(request):
        if isinstance(kernel, type(best)) and kernel.config.occupancy > 1:
            return kernel if planner.estimate(kernel, request) < limit else best
    return best


def _with_two_strips(kernel: Kernel, request: planner.Request) -> Kernel:
    """Gives each warp two m16 tiles, in as many CTAs.

    Weights that were loaded early are used up only as fast as they are decoded, which this hastens.
    It saves 1 us in q, k and v, and 2 in gate and up.
    """
    config, hardware = kernel.config, request.hardware
    if config.pipeline != "wgmma" or config.occupancy == 1 or config.tokens > 32:
        return kernel
    ctas, options = _ctas(kernel, request), list[Config]()
    if (config.channels, config.parts) == (128, 1):
        options = [replace(config, parts=2)] * (config.tokens <= 16) + [config]
    elif config.channels == 64 and ctas <= hardware.usable_sms(2 * config.split):
        options = [replace(config, channels=128, split=2 * config.split)]
    for option in options:
        keeps_bits = (option.parts, option.split) == (config.parts, config.split)
        if option.parts * option.split <= request.k_tiles and (
            keeps_bits or not request.batch_invariant
        ):
            with contextlib.suppress(Infeasible):
                wider = describe(replace(option, strips=2), request.types, hardware)
                if isinstance(wider, Kernel) and wider.memory.weights.stages >= _LEAST_STAGES:
                    return wider
    return kernel


def _ctas(kernel: Kernel, request: planner.Request) -> int:
    return kernel.launch_shape(-(-request.m // kernel.config.tokens), request.n).blocks
