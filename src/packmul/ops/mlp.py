"""A gated MLP as one call, so that its first matmul can round x for the second."""

from typing import NamedTuple

import torch
from torch import Tensor

from packmul import planner
from packmul.epilogues.graph import parse
from packmul.formats import ACTIVATION_GROUP
from packmul.kernels.epilogue.binding import Binding
from packmul.kernels.epilogue.rounded_gate import ARGUMENTS, RoundedGate, rounded_gate
from packmul.kernels.launch import Buffer, Recipe
from packmul.kernels.moe.routing import Grouping, Routing
from packmul.layouts.tiles import TiledLayout
from packmul.ops.matmul import Matmul, Weights, check_tokens, plain_epilogue
from packmul.ops.prepared import Choose


class GatedMatmul(Matmul):
    """The first matmul of an MLP, or of a layer of experts. `down` is the layout of the second.

    If the tile that it would have anyway can round the gate's result, it does.
    """

    def __init__(
        self,
        recipe: Recipe,
        choose: Choose,
        weights: Weights,
        down: TiledLayout,
        m: int,
        gate: Binding,
        grouping: Grouping | None = None,
    ) -> None:
        rounded = rounded_gate(gate.epilogue, weights.layout.n, down.scheme.activations)

        def choose_either(request: planner.Request, config: str | None) -> planner.Candidate:
            if rounded and not rounded.objection(planner.favourite(request, config).config):
                request = request._replace(types=request.types._replace(epilogue=rounded))
            return choose(request, config)

        self._gate = gate
        super().__init__(recipe, choose_either, weights, m, gate.epilogue.out, gate.epilogue, grouping)

    def launch_gate(
        self, routing: Routing | None, static_scale: Buffer | None
    ) -> tuple[Buffer, Buffer | None]:
        """Returns what the second matmul should `read`, given that one's static scale."""
        epilogue, (h,) = self.kernel.types.epilogue, self._gate.outputs
        if not isinstance(epilogue, RoundedGate):
            self.launch_fused(self._gate, routing)
            return h, static_scale
        # The codes take half of the room that the 16-bit result has, and their scales follow.
        m, k = h.rows, h.shape[-1]
        codes = h._replace(shape=(m, k), strides=(k, 1), dtype=epilogue.activations.dtype)
        form = {"shape": (m, k // ACTIVATION_GROUP), "strides": (1, m), "dtype": torch.float32}
        scales = h.at(codes.nbytes)._replace(**form)
        self.launch(ARGUMENTS(codes=codes, scales=scales), routing)
        return codes, scales


class MlpCall(NamedTuple):
    layouts: tuple[str, str]
    graph: str
    batch_invariant: bool

    def record(
        self,
        recipe: Recipe,
        choose: Choose,
        x: Buffer,
        gate_up: Buffer,
        gate_up_bias: Buffer | None,
        down: Buffer,
        down_bias: Buffer | None,
    ) -> None:
        first = Weights(self.layouts[0], gate_up, gate_up_bias, self.batch_invariant, None)
        second = Weights(self.layouts[1], down, down_bias, self.batch_invariant, None)
        m, y = x.rows, recipe.output((*x.shape[:-1], second.layout.n), x.dtype)
        check_tokens(x.shape, m)
        if m == 0:
            return
        gate = Binding(parse(self.graph), (m,), first.layout.n, (), x.dtype, recipe.temporary)
        upward = GatedMatmul(recipe, choose, first, second.layout, m, gate)
        downward = Matmul(recipe, choose, second, m, x.dtype, plain_epilogue(y))
        upward.read(x, None)
        downward.read(*upward.launch_gate(None, None))
        downward.launch_plain(y, None)
