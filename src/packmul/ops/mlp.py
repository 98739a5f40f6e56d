"""A gated MLP as one call, in which each of the two matmuls suits the other.

The first may round x for the second. The second starts while the first still runs, so it is spread
over the SMs.
"""

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from packmul import planner
from packmul.epilogues.gates import with_static_scale
from packmul.epilogues.graph import parse
from packmul.epilogues.matching import Function
from packmul.formats import ACTIVATION_GROUP, dtype_name
from packmul.kernels.epilogue.binding import Binding
from packmul.kernels.epilogue.rounded_gate import ARGUMENTS, RoundedGate, can_round, has_groups
from packmul.kernels.launch import COPY_BYTES, Buffer, Recipe
from packmul.kernels.moe.routing import Grouping, Routing
from packmul.layouts.base import Layout
from packmul.layouts.text import layout_from_text
from packmul.layouts.tiles import TiledLayout
from packmul.ops.activations import Packed, autocast
from packmul.ops.chained import is_long
from packmul.ops.checks import check_tensors
from packmul.ops.epilogue import trace
from packmul.ops.linear import multiply
from packmul.ops.matmul import Matmul, Weights, check_tokens, plain_epilogue
from packmul.ops.prepared import Choose, find, is_direct, recall, remember, run
from packmul.weight.checks import HALF_DTYPES, check_dense, check_operand, needs_grad


class GatedMatmul(Matmul):
    """The first matmul of an MLP, or of a layer of experts. `down` is the layout of the second.

    It rounds the gate's result for a static FP8 scale. For a scale in each group it does so if the
    tile that it would have anyway can.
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
        x, formula, n, rounded = gate.epilogue.out, gate.epilogue.formula, weights.layout.n, None
        if (
            (wanted := down.scheme.activations)
            and can_round(n, wanted)
            and formula.graph.is_gate(n)
        ):
            rounded = RoundedGate(x, formula=formula, activations=wanted)

        def choose_either(request: planner.Request, config: str | None) -> planner.Candidate:
            if rounded and not rounded.objection(planner.favourite(request, config).config):
                request = request._replace(types=request.types._replace(epilogue=rounded))
            return choose(request, config)

        self._gate, self._is_static = gate, _has_static_fp8(down) and formula.graph.is_gate(n)
        if self._is_static:  # where the scale lies makes no difference to the kernel
            gate = self._static_gate(n, Buffer((1,), (1,), torch.float32))
        super().__init__(recipe, choose_either, weights, m, x, gate.epilogue, grouping)

    def launch_gate(
        self, routing: Routing | None, static_scale: Buffer | None
    ) -> tuple[Buffer, Buffer | None]:
        """Returns what the second matmul should `read`, given that one's static scale."""
        epilogue, (h,) = self.kernel.types.epilogue, self._gate.outputs
        if self._is_static:
            assert static_scale is not None
            self.launch_fused(gate := self._static_gate(self._layout.n, static_scale), routing)
            return gate.outputs[0], static_scale._replace(shape=(h.rows, 1), strides=(0, 0))
        if not isinstance(epilogue, RoundedGate):
            self.launch_fused(self._gate, routing)
            return h, static_scale
        # The codes take half of the room that the 16-bit result has, and their scales follow.
        m, k = h.rows, h.shape[-1]
        codes = h._replace(shape=(m, k), strides=(k, 1), dtype=epilogue.activations.dtype)
        scales = Buffer((m, k // ACTIVATION_GROUP), (1, m), torch.float32, offset=h.offset + m * k)
        self.launch(ARGUMENTS(codes=codes, scales=scales), routing)
        return codes, scales

    def _static_gate(self, n: int, scale: Buffer) -> Binding:
        """Its codes take the room of the 16-bit result."""
        epilogue, (h,) = self._gate.epilogue, self._gate.outputs
        graph = with_static_scale(epilogue.formula.graph, dtype_name(epilogue.out))
        codes = h._replace(dtype=torch.float8_e4m3fn)
        return Binding(graph, (h.rows,), n, [scale], epilogue.out, lambda *_: codes)


def _has_static_fp8(down: Layout) -> bool:
    """int8 has no NaN, which only the quantizer can pass on, as a token's scale."""
    kind = down.scheme.activations
    is_static = kind is not None and (kind.dtype, kind.scaling) == (torch.float8_e4m3fn, "static")
    return is_static and down.k % COPY_BYTES == 0


class MlpCall(NamedTuple):
    """Takes x and its scales as a `LinearCall` does. `dtype` is that of the gate and the result."""

    layouts: tuple[str, str]
    graph: str
    dtype: torch.dtype
    batch_invariant: bool

    def record(
        self,
        recipe: Recipe,
        choose: Choose,
        x: Buffer,
        gate_up: Buffer,
        gate_up_bias: Buffer | None,
        x_scales: Buffer | None,
        down: Buffer,
        down_bias: Buffer | None,
        down_x_scale: Buffer | None,
    ) -> None:
        first = Weights(self.layouts[0], gate_up, gate_up_bias, self.batch_invariant, None)
        second = Weights(self.layouts[1], down, down_bias, self.batch_invariant, None)
        m, y = x.rows, recipe.output((*x.shape[:-1], second.layout.n), self.dtype)
        check_tokens(x.shape, m)
        if m == 0:
            return
        gate = Binding(parse(self.graph), (m,), first.layout.n, (), self.dtype, recipe.temporary)
        upward = GatedMatmul(recipe, choose, first, second.layout, m, gate)
        downward = Matmul(recipe, choose, second, m, self.dtype, plain_epilogue(y))
        upward.read(x, x_scales)
        downward.read(*upward.launch_gate(None, down_x_scale))
        downward.launch_plain(y, None)
        if is_long(downward.kernel, second.layout.k_tiles):
            recipe.spread(downward.kernel)


def can_join(gate_up: Packed, down: Packed) -> bool:
    """Tells whether `mlp` takes these weights."""
    first, second = gate_up._cell.layout, down._cell.layout
    return (
        type(first) is type(second) is TiledLayout
        and first.n == 2 * second.k
        and gate_up._columns is down._columns is None
        and gate_up._packed.device == down._packed.device
    )


def hands_over(gate_up: Packed, down: Packed) -> bool:
    """Tells whether, in `mlp`, a gate on the first weight may round for the second."""
    first, second = gate_up._cell.layout, down._cell.layout
    if type(first) is not TiledLayout:
        return False
    is_block_fp8 = first.arrangement == "blocks" and has_groups(first.scheme.activations)
    by_groups = is_block_fp8 and can_round(first.n, second.scheme.activations)
    return (by_groups or _has_static_fp8(second)) and can_join(gate_up, down)


def mlp(
    x: Tensor,
    gate_up: Packed,
    gate_up_bias: Tensor | None,
    down: Packed,
    down_bias: Tensor | None,
    gate: Function,
    batch_invariant: bool,
) -> Tensor:
    """Gives the bits of two calls of `linear`, for weights of which `can_join` is true."""
    first = gate_up._packed, gate_up_bias, gate_up._x_scale
    inputs = x, *first, down._packed, down_bias, down._x_scale
    layouts = gate_up._cell.text, down._cell.text
    signature, known = recall(inputs, None, gate, batch_invariant, layouts)
    if known is not None:
        return cast(Tensor, known.run(inputs))

    check_dense("x", x)
    biases, invariant = (gate_up_bias, down_bias), batch_invariant
    if x.dtype not in HALF_DTYPES or autocast(x) is not x or needs_grad(x, *biases):
        h = multiply(x, gate_up, gate_up_bias, epilogue=gate, batch_invariant=invariant)
        return cast(Tensor, multiply(h, down, down_bias, batch_invariant=invariant))

    check_tensors(x, gate_up, gate_up_bias, None, None)
    if down_bias is not None:
        check_operand("bias", down_bias, [down._cell.layout.n], x.device)
    graph = trace(gate, gate_up._cell.layout.n, None, ())[0].text
    if not is_direct(inputs):
        return cast(Tensor, _operator(*inputs, *layouts, graph, invariant))
    prepared = find(MlpCall(layouts, graph, x.dtype, invariant), inputs)
    if signature is not None:
        remember(signature, prepared, inputs, inputs, gate)
    return cast(Tensor, prepared.run(inputs))


@torch.library.custom_op("packmul::mlp", mutates_args=())
def _operator(
    x: Tensor,
    gate_up: Tensor,
    gate_up_bias: Tensor | None,
    gate_up_x_scale: Tensor | None,
    down: Tensor,
    down_bias: Tensor | None,
    down_x_scale: Tensor | None,
    gate_up_layout: str,
    down_layout: str,
    graph: str,
    batch_invariant: bool,
) -> Tensor:
    call = MlpCall((gate_up_layout, down_layout), graph, x.dtype, batch_invariant)
    y: Tensor = run(
        call, (x, gate_up, gate_up_bias, gate_up_x_scale, down, down_bias, down_x_scale)
    )
    return y


@_operator.register_fake
def _(x: Tensor, *arguments: Any) -> Tensor:
    down_layout = arguments[7]
    return x.new_empty(*x.shape[:-1], layout_from_text(down_layout).n)
