"""`moe`: checks a call of a layer of experts, and gives it to kernels or to torch operators."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from packmul.epilogues import swiglu
from packmul.epilogues.graph import parse
from packmul.epilogues.matching import Function, Operand
from packmul.formats import dtype_name
from packmul.hardware import TCGEN05, Hardware
from packmul.kernels.epilogue.binding import Binding
from packmul.kernels.launch import Buffer, Launch, Number, Recipe
from packmul.kernels.moe.combine import MAX_FUSED_TOP_K, Combine
from packmul.kernels.moe.routing import Grouping, permute, sort_ids
from packmul.layouts.base import Layout
from packmul.layouts.text import layout_from_text
from packmul.layouts.tiles import TiledLayout
from packmul.ops.activations import autocast, check_scales
from packmul.ops.checks import check_experts, check_indices, check_options
from packmul.ops.epilogue import as_tensor, check_epilogue, trace
from packmul.ops.linear import SEQUENCES, grouped_linear
from packmul.ops.matmul import Matmul, Weights, plain_epilogue
from packmul.ops.mlp import GatedMatmul
from packmul.ops.prepared import Choose, find, is_direct, recall, remember, run
from packmul.weight import Weight
from packmul.weight.checks import (
    MAX_DIMENSION,
    check_dense,
    check_flag,
    check_float,
    check_operand,
    check_weight,
    needs_grad,
)

Configs = str | tuple[str | None, str | None] | None

_SORT_SECONDS = 2.5e-6  # that sort.cuh adds to a short layer on an H100
# There, gathering costs a busy matmul about 12%. Copying x first costs as much with fewer channels.
_PERMUTE_CHANNELS, _PERMUTE_ROWS = 4096, 96
# Up to so many unsorted rows, the down matmul also combines. With more, a CTA has several tiles and
# meets the others after each: Qwen3's 32 rows lose 5% on an H200.
_FUSED_COMBINE_ROWS = 16


def moe(
    x: Tensor,
    gate_up: Weight,
    down: Weight,
    expert_ids: Tensor,
    expert_weights: Tensor,
    epilogue: Callable[..., Any] = swiglu,
    *,
    operands: Sequence[Tensor | float] = (),
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    round_products: bool = False,
    batch_invariant: bool = False,
    config: Configs = None,
) -> Tensor:
    """Sends each token through its experts, and adds up their weighted results.

    For expert `e` that is `linear(linear(x, gate_up[e], epilogue=epilogue), down[e])`. These
    products are weighted and added in float32, in the order of the ids, and the sum is rounded.

    Args:
        x: `[..., H]`.
        gate_up: `[E, 2 * I, H]`, with its rows from `interleave`.
        down: `[E, H, I]`.
        expert_ids: int32 or int64 `[..., top_k]`. One outside 0 to E - 1, such as -1, adds nothing.
        expert_weights: `[..., top_k]` in float16, bfloat16 or float32.
        epilogue: Makes a row of I values from each row of gate_up's sums.
        operands: Its further arguments, which are the same for every row.
        gate_up_bias: `[E, 2 * I]`, interleaved like the weight.
        down_bias: `[E, H]`.
        out_dtype: The default is x's dtype.
        round_products: Rounds each product to x's dtype before it is weighted, which halves their
            bytes in memory. By default they stay in float32.
        batch_invariant: Gives a token the same bits in any batch, however the others are routed.
        config: Forces a GPU kernel configuration on both matmuls, or one on each.
    """
    if type(gate_up) is not Weight or type(down) is not Weight:
        check_weight("gate_up", gate_up)
        check_weight("down", down)
    layouts, signature = (gate_up._cell.text, down._cell.text), None
    rest = gate_up._packed, gate_up_bias, gate_up._x_scale, down._packed, down_bias, down._x_scale
    if gate_up._columns is None and down._columns is None and type(operands) in SEQUENCES:
        given = x, *rest, expert_ids, expert_weights, *operands
        facts = layouts, out_dtype, config, round_products, type(round_products)  # as 1 == True
        signature, known = recall(given, None, epilogue, batch_invariant, facts)
        if known is not None:
            y: Tensor = known.run(given)
            return y

    x = autocast(check_dense("x", x))
    _check_tensors(x, gate_up, down, expert_ids, expert_weights, gate_up_bias, down_bias)
    out_dtype = x.dtype if out_dtype is None else out_dtype
    is_pair = isinstance(config, tuple | list) and len(config) == 2
    configs: Any = tuple(config or ()) if is_pair else (config, config)
    check_options(gate_up._cell.layout, out_dtype, batch_invariant, *configs)
    check_flag("round_products", round_products)
    graph = gate_graph(epilogue, operands, gate_up, down, x.dtype)
    inputs = x, *rest, expert_ids, expert_weights, *operands
    on_gpu = type(gate_up._cell.layout) is TiledLayout
    is_chain = not on_gpu or needs_grad(*inputs) or has_act_order(gate_up, down)
    if not is_chain and is_direct(inputs):
        call = MoECall(layouts, configs, graph, out_dtype, batch_invariant, round_products)
        prepared = find(call, inputs)
        if signature is not None:
            remember(signature, prepared, given, inputs, epilogue)
        return cast(Tensor, prepared.run(inputs))

    tokens = x.reshape(-1, x.shape[-1])
    ids, weights = (t.reshape(tokens.shape[0], t.shape[-1]) for t in (expert_ids, expert_weights))
    if is_chain:
        multiply = functools.partial(grouped_linear, batch_invariant=batch_invariant)
        rows, offsets, places = sort_rows(tokens, ids, len(gate_up._packed))
        gated = functools.partial(multiply, epilogue=epilogue, operands=operands)
        h = gated(rows, gate_up, offsets, gate_up_bias, config=configs[0])
        results = multiply(h, down, offsets, down_bias, out_dtype=torch.float32, config=configs[1])
        # Asked for bfloat16, a CPU would round before it adds the bias too.
        results = results.to(product_dtype(x.dtype, round_products))
        results = results.index_select(0, places.flatten()).unflatten(0, places.shape)
        y = combine_rows(results, ids, weights, len(gate_up._packed)).to(out_dtype)
    else:
        first = gate_up._packed, layouts[0], gate_up_bias, gate_up._x_scale, configs[0]
        second = down._packed, layouts[1], down_bias, down._x_scale, configs[1]
        options = graph, [as_tensor(each, x) for each in operands], out_dtype, batch_invariant
        y = operator(tokens, ids, weights, *first, *second, *options, round_products)
    return y if x.dim() == 2 else y.view(*x.shape[:-1], y.shape[-1])


class MoECall(NamedTuple):
    """A layer on a GPU: sort, gate and up, down, combine. Each overlaps the one before."""

    layouts: tuple[str, str]
    configs: tuple[str | None, str | None]
    graph: str  # of the first matmul's epilogue
    out_dtype: torch.dtype
    batch_invariant: bool
    round_products: bool

    def record(
        self,
        recipe: Recipe,
        choose: Choose,
        x: Buffer,
        gate_up: Buffer,
        gate_up_bias: Buffer | None,
        gate_up_x_scale: Buffer | None,
        down: Buffer,
        down_bias: Buffer | None,
        down_x_scale: Buffer | None,
        ids: Buffer,
        weights: Buffer,
        *operands: Buffer | Number,
    ) -> None:
        layouts, configs, graph, out_dtype, invariant, round_products = self
        first = Weights(layouts[0], gate_up, gate_up_bias, invariant, configs[0])
        second = Weights(layouts[1], down, down_bias, invariant, configs[1])
        top_k, experts, n = ids.shape[-1], gate_up.shape[0], second.layout.n
        y, rows = recipe.output((*x.shape[:-1], n), out_dtype), x.rows * top_k
        if rows > MAX_DIMENSION:
            raise ValueError(f"expert_ids holds {rows} ids; the limit is {MAX_DIMENSION}")
        if rows == 0:
            recipe.in_torch(Tensor.zero_, y)
            return

        gate = Binding(parse(graph), (rows,), first.layout.n, operands, x.dtype, recipe.temporary)
        ids, weights = recipe.contiguous(ids), recipe.contiguous(weights)
        combine = Combine(recipe, product_dtype(x.dtype, round_products), ids, weights, y, experts)
        grouping = _grouping(recipe.hardware, x.rows, top_k, experts, first.layout, second.layout)
        in_order = grouping._replace(gathers=False)
        is_fused = not grouping.sorted and rows <= _FUSED_COMBINE_ROWS and top_k <= MAX_FUSED_TOP_K
        store = combine.epilogue() if is_fused else plain_epilogue(combine.products)
        upward = GatedMatmul(recipe, choose, first, second.layout, rows, gate, grouping)
        downward = Matmul(recipe, choose, second, rows, x.dtype, store, in_order)

        tiles = upward.tile_tokens, downward.tile_tokens
        up_routing, down_routing, places = sort_ids(recipe, ids, grouping, tiles)
        if places and not grouping.gathers:
            x = permute(recipe, x, places, top_k)
        upward.read(x, gate_up_x_scale)
        downward.read(*upward.launch_gate(up_routing, down_x_scale))
        if is_fused:
            downward.launch(combine.epilogue_arguments(), down_routing)
            _spread(recipe, upward, downward)
        else:
            downward.launch_plain(combine.products, down_routing)
            combine.launch(places)


def _spread(recipe: Recipe, upward: Matmul, downward: Matmul) -> None:
    """Spreads the matmuls of a layer that ends with the second, whose CTAs leave the SMs unevenly.

    On an H100, doubling up costs gpt-oss 30% in gate and up at one token, and 20% in down at two.
    But if down can start beside gate and up, it gains more from loading early.
    """
    recipe.spread(upward.kernel)
    before = recipe.steps[-2]
    follows_directly = isinstance(before, Launch) and before.kernel is upward.kernel
    if not follows_directly or upward.kernel.config.occupancy == 1:
        recipe.spread(downward.kernel)


def _grouping(
    hardware: Hardware, tokens: int, top_k: int, experts: int, gate_up: Layout, down: Layout
) -> Grouping:
    """Chooses how the first matmul finds its rows."""
    # Without the sort, an expert is read once for each of its rows. With few, that costs less.
    distinct = experts * (1 - (1 - min(1, top_k / experts)) ** tokens)
    repeated_bytes = (tokens * top_k - distinct) * (gate_up.nbytes + down.nbytes)
    if repeated_bytes <= _SORT_SECONDS * hardware.memory_bytes_per_s:
        return Grouping(experts, sorted=False, gathers=True)
    is_busy = tokens * top_k >= _PERMUTE_ROWS * experts and gate_up.n >= _PERMUTE_CHANNELS
    uses_tma = hardware.has_wgmma or hardware.offers(TCGEN05)
    return Grouping(experts, gathers=not (is_busy and uses_tma))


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
    round_products: bool = False,
) -> Tensor:
    layouts, configs = (gate_up_layout, down_layout), (gate_up_config, down_config)
    matmuls = gate_up, gate_up_bias, gate_up_x_scale, down, down_bias, down_x_scale
    call = MoECall(layouts, configs, graph, out_dtype, batch_invariant, round_products)
    y: Tensor = run(call, (x, *matmuls, ids, weights, *operands))
    return y


@operator.register_fake
def _(x: Tensor, *arguments: Any) -> Tensor:
    down_layout, out_dtype = arguments[8], arguments[14]
    return x.new_empty(x.shape[0], layout_from_text(down_layout).n, dtype=out_dtype)


def has_act_order(gate_up: Weight, down: Weight) -> bool:
    """With it, torch must gather x's columns for each matmul, and the layer is a chain of them."""
    return gate_up._columns is not None or down._columns is not None


def product_dtype(x: torch.dtype, round_products: bool) -> torch.dtype:
    """Returns the type in which the down matmul hands its products to the weighted sum."""
    return x if round_products else torch.float32


def sort_rows(x: Tensor, ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns a row of x for each id, sorted by expert; their offsets; and each id's row."""
    keys = ids.long().masked_fill((ids < 0) | (ids >= experts), experts).flatten()
    keys, order = keys.sort(stable=True)
    offsets = torch.searchsorted(keys, torch.arange(experts, device=x.device), right=True)
    # Through a permutation, so that the backward pass adds up a token's rows in a fixed order.
    rows = x[:, None].expand(-1, ids.shape[1], -1).flatten(0, 1).index_select(0, order)
    return rows, offsets, order.argsort().view(ids.shape)


def combine_rows(results: Tensor, ids: Tensor, weights: Tensor, experts: int) -> Tensor:
    """Adds `[T, top_k, H]` up to a float32 `[T, H]`. Ids out of range must have results of zero."""
    weights = weights.float().masked_fill((ids < 0) | (ids >= experts), 0)
    y = results.new_zeros(results.shape[0], results.shape[2], dtype=torch.float32)
    # The gradient of each `results[:, i]` would be as large as all of them.
    for result, weight in zip(results.unbind(1), weights.unbind(1), strict=True):
        y = y + result * weight[:, None]
    return y


def _check_tensors(
    x: Tensor,
    gate_up: Weight,
    down: Weight,
    ids: Tensor,
    weights: Tensor,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
) -> None:
    check_experts("gate_up", gate_up)
    check_experts("down", down)
    experts, device, k = len(gate_up._packed), gate_up._packed.device, gate_up._cell.k
    if len(down._packed) != experts:
        raise ValueError(f"down has {len(down)} experts; it must have {experts}, as gate_up")
    for name, other in (("x", x), ("down", down._packed)):
        if other.device != device:
            raise ValueError(f"{name} is on {other.device}; it must be with gate_up, on {device}")
    if not x.dim() or x.shape[-1] != k:
        raise ValueError(f"x has shape {list(x.shape)}; for this gate_up it must be [..., {k}]")
    check_float("x.dtype", x.dtype)
    check_scales(x, gate_up, None)
    check_indices("expert_ids", ids, device)
    if ids.dim() != x.dim() or ids.shape[:-1] != x.shape[:-1]:
        lead = "".join(f"{size}, " for size in x.shape[:-1])
        raise ValueError(f"expert_ids has shape {list(ids.shape)}; it must be [{lead}top_k]")
    check_operand("expert_weights", weights, list(ids.shape), device)
    for name, bias, w in (("gate_up_bias", gate_up_bias, gate_up), ("down_bias", down_bias, down)):
        if bias is not None:
            check_operand(name, bias, [experts, w._cell.layout.n], device)


def gate_graph(
    function: Function, operands: Sequence[Operand], gate_up: Weight, down: Weight, x: torch.dtype
) -> str:
    """Returns the text of an epilogue that turns each row of sums into a row for `down`."""
    if function is None:
        raise TypeError("epilogue is None; it must be a function of acc, such as packmul.swiglu")
    check_epilogue(function, operands, gate_up._packed.device)
    outline, _, _ = trace(function, gate_up._cell.layout.n, None, operands)
    if not (outline.single and outline.keeps_tokens_apart):
        raise ValueError("epilogue must return one tensor, with a row for each row of acc")
    if (row := list(outline.row_shapes[0])) != [down._cell.k]:
        raise ValueError(
            f"epilogue makes rows of shape {row} from gate_up {list(gate_up.shape)}; "
            f"for down {list(down.shape)} they must be [{down._cell.k}]"
        )
    if outline.dtypes[0] not in (None, dtype_name(x)):
        raise TypeError(f"epilogue returns {outline.dtypes[0]}; it must leave the rounding to moe")
    return outline.text
