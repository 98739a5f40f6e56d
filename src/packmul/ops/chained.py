"""A matmul in a chain of short ones, as in a decode step, where how they share the SMs matters.

Under PDL a kernel's CTAs land wherever there is room while the one before it runs. The figures are
an H100's, for a layer of Llama-3-8B in int4 and one token.
"""

from typing import NamedTuple

from packmul import planner
from packmul.hardware import RESERVED_SHARED_BYTES, Hardware
from packmul.kernels import Kernel
from packmul.kernels.launch import Buffer, Launch, Number, Recipe
from packmul.ops.matmul import LinearCall
from packmul.ops.prepared import Choose

# A CTA that fills its SM can load nothing early, and nor can the next one. Gate and up lose this.
_FILLING_SECONDS = 3e-6
_SHARED_UNIT = 128  # in which shared memory is handed out


class ChainedCall(NamedTuple):
    """With `spreads`, no two of its CTAs share an SM if there are enough SMs.

    Left alone, they double up where the previous kernel ended first, and the whole matmul waits for
    those: down takes 14.5 us, and not 9.5. Two such calls cannot overlap, so they must alternate
    with others.
    """

    call: LinearCall
    spreads: bool

    def record(self, recipe: Recipe, choose: Choose, *inputs: Buffer | Number | None) -> None:
        def choose_sharing(request: planner.Request, _: str | None) -> planner.Candidate:
            return choose(request, _sharing_config(request.bucketed()))

        self.call.record(recipe, choose_sharing, *inputs)  # type: ignore[arg-type]
        if self.spreads:
            recipe.steps = [
                _spread(x, recipe.hardware) if isinstance(x, Launch) else x for x in recipe.steps
            ]


def _sharing_config(request: planner.Request) -> str | None:
    """Names a kernel that leaves half an SM free, if it should replace the planner's choice."""
    best, *others = planner.ranking(request)
    if (
        not request.hardware.has_tma
        or best.config.occupancy > 1
        or planner.favourite(request) is not best
    ):
        return None
    limit = planner.estimate(best, request) + _FILLING_SECONDS
    sharing = (
        x for x in others if x.config.occupancy > 1 and x.config.pipeline == best.config.pipeline
    )
    kernel = next(sharing, None)
    return str(kernel.config) if kernel and planner.estimate(kernel, request) < limit else None


def _spread(launch: Launch, hardware: Hardware) -> Launch:
    """Asks for a little more than half of an SM's shared memory."""
    shape = launch.shape
    fits = shape.blocks <= hardware.clusters(shape.cluster) * shape.cluster
    if not (isinstance(launch.kernel, Kernel) and shape.dependent and fits):
        return launch
    over_half = hardware.shared_bytes // 2 + _SHARED_UNIT - RESERVED_SHARED_BYTES
    return launch._replace(shape=shape._replace(shared_bytes=max(shape.shared_bytes, over_half)))
