"""A layer of experts on a GPU: sort, gate and up, down, combine. Each overlaps the one before."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from packmul import planner, runtime
from packmul.epilogues.matching import Operand
from packmul.hardware import TCGEN05, Hardware
from packmul.kernels import Epilogue
from packmul.kernels.epilogue import VECTOR_CHANNELS
from packmul.kernels.moe.combine import COMBINING, combine_program, combine_shape
from packmul.kernels.moe.routing import Grouping
from packmul.layouts.base import Layout
from packmul.layouts.text import layout_from_text
from packmul.layouts.tiles import TiledLayout
from packmul.ops import bindings, calls, gpu
from packmul.ops.inputs import Inputs, request_for
from packmul.ops.routing import route, spread
from packmul.weight import Weight
from packmul.weight.checks import MAX_DIMENSION

_SORT_SECONDS = 2.5e-6  # that sort.cuh adds to a short layer on an H100
# There, gathering costs a busy matmul about 12%. Copying x first costs as much with fewer channels.
_SPREAD_CHANNELS, _SPREAD_ROWS = 4096, 96


class Matmul(NamedTuple):
    data: Tensor
    layout: TiledLayout
    bias: Tensor | None
    x_scale: Tensor | None
    config: str | None

    @staticmethod
    def of(w: Weight, bias: Tensor | None, config: str | None = None) -> "Matmul":
        return Matmul(w._packed, cast(TiledLayout, w._cell.layout), bias, w._x_scale, config)

    @property
    def key(self) -> tuple[object, ...]:
        return self.layout.key, self.bias is not None and self.bias.dtype, self.config


class _Plan(NamedTuple):
    grouping: Grouping
    configs: tuple[str, str]
    tiles: tuple[int, int]
    combine: Callable[[bytes], None]


def run(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    first: Matmul,
    second: Matmul,
    graph: str,
    operands: Sequence[Operand],
    out_dtype: torch.dtype,
    batch_invariant: bool,
) -> Tensor:
    """Takes checked matrices, and the text of the first matmul's epilogue."""
    (tokens, top_k), experts, n = ids.shape, len(first.data), second.layout.n
    rows, card = tokens * top_k, runtime.gpu_for(x.device)
    if rows > MAX_DIMENSION:
        raise ValueError(f"expert_ids holds {rows} ids; the limit is {MAX_DIMENSION}")
    if rows == 0:
        return x.new_zeros(tokens, n, dtype=out_dtype)
    assert card is not None

    binding = bindings.of_text(graph, first.layout.n, rows, operands, x.dtype)
    dtypes = x.dtype, weights.dtype, out_dtype
    key = card, binding, experts, top_k, first.key, second.key, dtypes, batch_invariant
    plan: _Plan | None = calls.find(key)
    if plan is None:
        hardware, matmuls = card.hardware, (first, second)
        asked = requests(
            hardware, tokens, top_k, *matmuls, x.dtype, binding.epilogue, batch_invariant
        )
        pairs = zip(asked, matmuls, strict=True)
        chosen = [planner.plan(request, matmul.config).kernel.config for request, matmul in pairs]
        grouping = asked[0].grouping
        assert grouping is not None
        program = combine_program(weights.dtype, out_dtype, n, top_k)
        combine = calls.helper(card, program, combine_shape(hardware, tokens, n))
        configs, tiles = (str(chosen[0]), str(chosen[1])), (chosen[0].tokens, chosen[1].tokens)
        plan = calls.keep(key, _Plan(grouping, configs, tiles, combine))

    ids, weights = ids.contiguous(), weights.contiguous()
    upward, downward, places = route(card, ids, plan.grouping, plan.tiles)
    if not plan.grouping.gathers:
        x = spread(card, x, places, top_k)
    inputs = Inputs(x, first.data, first.layout, first.bias, first.x_scale, upward)
    (h,) = binding.run(inputs, operands, None, batch_invariant, plan.configs[0])

    columns = n + -n % VECTOR_CHANNELS
    results = torch.empty(rows, columns, dtype=torch.float32, device=x.device)
    inputs = Inputs(h, second.data, second.layout, second.bias, second.x_scale, downward)
    gpu.multiply(inputs, results, columns, batch_invariant, plan.configs[1])

    y = torch.empty(tokens, n, dtype=out_dtype, device=x.device)
    read = results.data_ptr(), places, ids.data_ptr(), ids.itemsize, weights.data_ptr()
    plan.combine(COMBINING.pack(*read, y.data_ptr(), n, top_k, experts))
    return y


def requests(
    hardware: Hardware,
    tokens: int,
    top_k: int,
    first: Matmul,
    second: Matmul,
    x: torch.dtype,
    epilogue: Epilogue,
    batch_invariant: bool,
    grouping: Grouping | None = None,
) -> list[planner.Request]:
    """What the two matmuls ask the planner."""
    layouts = first.layout, second.layout
    grouping = grouping or _grouping(hardware, tokens, top_k, len(first.data), *layouts)
    unrounded = Epilogue(torch.float32, aligned=second.layout.n % VECTOR_CHANNELS == 0)
    stages = (first, epilogue, grouping), (second, unrounded, grouping._replace(gathers=False))
    asked = []
    for (_, layout, bias, *_), finish, own in stages:
        types = x, None if bias is None else bias.dtype, finish
        asked.append(request_for(hardware, layout, tokens * top_k, *types, batch_invariant, own))
    return asked


def _grouping(
    hardware: Hardware, tokens: int, top_k: int, experts: int, gate_up: Layout, down: Layout
) -> Grouping:
    """That of the first matmul."""
    # Without the sort, an expert is read once for each of its rows. With few, that costs less.
    distinct = experts * (1 - (1 - min(1, top_k / experts)) ** tokens)
    repeated_bytes = (tokens * top_k - distinct) * (gate_up.nbytes + down.nbytes)
    if repeated_bytes <= _SORT_SECONDS * hardware.memory_bytes_per_s:
        return Grouping(experts, sorted=False, gathers=True)
    is_busy = tokens * top_k >= _SPREAD_ROWS * experts and gate_up.n >= _SPREAD_CHANNELS
    has_tensor_copies = hardware.has_wgmma or hardware.offers(TCGEN05)
    return Grouping(experts, gathers=not (is_busy and has_tensor_copies))


@torch.library.custom_op("packmul::moe", mutates_args=())
def operator(
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    gate_up_layout: str,
    gate_up_bias: Tensor | None,
    gate_up_x_scale: Tensor | None,
    gate_up_config: str | None,
    down: Tensor,
    down_layout: str,
    down_bias: Tensor | None,
    down_x_scale: Tensor | None,
    down_config: str | None,
    graph: str,
    operands: Sequence[Tensor],
    out_dtype: torch.dtype,
    batch_invariant: bool,
) -> Tensor:
    one, other = (cast(TiledLayout, layout_from_text(t)) for t in (gate_up_layout, down_layout))
    first = Matmul(gate_up, one, gate_up_bias, gate_up_x_scale, gate_up_config)
    second = Matmul(down, other, down_bias, down_x_scale, down_config)
    return run(x, ids, weights, first, second, graph, operands, out_dtype, batch_invariant)


@operator.register_fake
def _(x: Tensor, *arguments: Any) -> Tensor:
    down_layout, out_dtype = arguments[8], arguments[-2]
    return x.new_empty(x.shape[0], layout_from_text(down_layout).n, dtype=out_dtype)
