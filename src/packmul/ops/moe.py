"""`moe`: checks a call of a layer of experts, and picks its kernels or a chain of operators."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled

from packmul.epilogues import swiglu
from packmul.epilogues.matching import Failure, Function, Operand, Outline, promoted_dtype
from packmul.formats import dtype_name
from packmul.layouts.tiles import TiledLayout
from packmul.ops import fused, moe_gpu
from packmul.ops.grouped import check_experts, check_indices, grouped_linear
from packmul.ops.linear import autocast, check_config, check_unusual_x, is_traced
from packmul.weight import Weight
from packmul.weight.checks import (
    HALF_DTYPES,
    PLAIN_TYPES,
    check_dense,
    check_flag,
    check_float,
    check_operand,
)

Configs = str | tuple[str | None, str | None] | None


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
    batch_invariant: bool = False,
    config: Configs = None,
) -> Tensor:
    """Sends each token through its experts, and adds up their weighted results.

    For expert `e` that is `linear(linear(x, gate_up[e], epilogue=epilogue), down[e])`. The results
    stay in float32, are added in the order of the ids, and are rounded once.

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
        batch_invariant: Gives a token the same bits in any batch, however the others are routed.
        config: Forces a GPU kernel configuration on both matmuls, or one on each.
    """
    check_experts("gate_up", gate_up)
    check_experts("down", down)
    check_dense("x", x)
    if _is_any_autocast_enabled():
        x = autocast(x)
    _check_tensors(x, gate_up, down, expert_ids, expert_weights, gate_up_bias, down_bias)
    out_dtype = x.dtype if out_dtype is None else out_dtype
    check_float("out_dtype", out_dtype)
    check_flag("batch_invariant", batch_invariant)
    configs = _configs(config, gate_up)
    graph = _outline(epilogue, operands, gate_up, down, x.dtype).text

    given = x, expert_ids, expert_weights, gate_up_bias, down_bias, *operands
    tensors = [each for each in given if isinstance(each, Tensor)]
    needs_grad = torch.is_grad_enabled() and any(each.requires_grad for each in tensors)
    tokens = x if x.dim() == 2 else x.reshape(-1, x.shape[-1])
    ids, weights = expert_ids, expert_weights
    if x.dim() != 2:
        ids, weights = (each.reshape(tokens.shape[0], each.shape[-1]) for each in (ids, weights))

    if type(gate_up._cell.layout) is not TiledLayout or needs_grad or has_act_order(gate_up, down):
        multiply = functools.partial(grouped_linear, batch_invariant=batch_invariant)
        rows, offsets, places = sort_rows(tokens, ids, len(gate_up._packed))
        gated = functools.partial(multiply, epilogue=epilogue, operands=operands)
        h = gated(rows, gate_up, offsets, gate_up_bias, config=configs[0])
        results = multiply(h, down, offsets, down_bias, out_dtype=torch.float32, config=configs[1])
        results = results.index_select(0, places.flatten()).unflatten(0, places.shape)
        y = combine_rows(results, ids, weights, len(gate_up._packed)).to(out_dtype)
    elif is_traced() or any(type(each) not in PLAIN_TYPES for each in (*tensors, gate_up._packed)):
        y = moe_gpu.operator(
            tokens,
            ids,
            weights,
            *(gate_up._packed, gate_up._cell.text, gate_up_bias, gate_up._x_scale, configs[0]),
            *(down._packed, down._cell.text, down_bias, down._x_scale, configs[1]),
            graph,
            [fused.as_tensor(each, x) for each in operands],
            out_dtype,
            batch_invariant,
        )
    else:
        first = moe_gpu.Matmul.of(gate_up, gate_up_bias, configs[0])
        second = moe_gpu.Matmul.of(down, down_bias, configs[1])
        y = moe_gpu.run(
            tokens, ids, weights, first, second, graph, operands, out_dtype, batch_invariant
        )
    return y if x.dim() == 2 else y.view(*x.shape[:-1], y.shape[-1])


def has_act_order(gate_up: Weight, down: Weight) -> bool:
    """If so, torch must gather x's columns for each matmul, and the layer is a chain of them."""
    return gate_up._columns is not None or down._columns is not None


def sort_rows(x: Tensor, ids: Tensor, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """A row of x for each id, in the order of the experts; their offsets; and each id's row."""
    keys = ids.long().masked_fill((ids < 0) | (ids >= experts), experts).flatten()
    keys, order = keys.sort(stable=True)
    offsets = torch.searchsorted(keys, torch.arange(experts, device=x.device), right=True)
    # Through a permutation, so that the backward pass adds up a token's rows in a fixed order.
    rows = x[:, None].expand(-1, ids.shape[1], -1).flatten(0, 1).index_select(0, order)
    return rows, offsets, order.argsort().view(ids.shape)


def combine_rows(results: Tensor, ids: Tensor, weights: Tensor, experts: int) -> Tensor:
    """`[T, top_k, H]` -> `[T, H]`, where the results of ids out of range are zero."""
    weights = weights.float().masked_fill((ids < 0) | (ids >= experts), 0)
    y = results.new_zeros(results.shape[0], results.shape[2])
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
    experts, device, k = len(gate_up._packed), gate_up._packed.device, gate_up._cell.k
    if len(down._packed) != experts:
        raise ValueError(f"down has {len(down)} experts; it must have {experts}, as gate_up")
    for name, other in (("x", x), ("down", down._packed)):
        if other.device != device:
            raise ValueError(f"{name} is on {other.device}; it must be with gate_up, on {device}")
    if not x.dim() or x.shape[-1] != k:
        raise ValueError(f"x has shape {list(x.shape)}; for this gate_up it must be [..., {k}]")
    if x.dtype not in HALF_DTYPES:
        check_float("x.dtype", x.dtype)
        check_unusual_x(x, gate_up, None)
    check_indices("expert_ids", ids, device)
    if ids.dim() != x.dim() or ids.shape[:-1] != x.shape[:-1]:
        lead = "".join(f"{size}, " for size in x.shape[:-1])
        raise ValueError(f"expert_ids has shape {list(ids.shape)}; it must be [{lead}top_k]")
    check_operand("expert_weights", weights, list(ids.shape), device)
    for name, bias, w in (("gate_up_bias", gate_up_bias, gate_up), ("down_bias", down_bias, down)):
        if bias is not None:
            check_operand(name, bias, [experts, w._cell.layout.n], device)


def _configs(config: Configs, gate_up: Weight) -> tuple[str | None, str | None]:
    first, second = (
        config if isinstance(config, tuple | list) and len(config) == 2 else (config, config)
    )
    for each in (first, second):
        if each is not None:
            check_config(each, gate_up._cell.layout)
    return first, second


def _outline(
    function: Function, operands: Sequence[Operand], gate_up: Weight, down: Weight, x: torch.dtype
) -> Outline:
    """Of an epilogue that turns each row of sums into a row for `down`."""
    if function is None:
        raise TypeError("epilogue is None; it must be a function of acc, such as packmul.swiglu")
    fused.check_epilogue(function, operands, gate_up._packed.device)
    shapes = [each.shape if isinstance(each, Tensor) else () for each in operands]
    outline: Outline | Failure = fused.outliner()(
        function,
        operator.index(gate_up._cell.layout.n),
        tuple([tuple([operator.index(size) for size in shape]) for shape in shapes]),
        tuple([promoted_dtype(each) for each in operands]),
    )
    if isinstance(outline, Failure):
        raise outline.error()
    if not (outline.single and outline.keeps_tokens_apart):
        raise ValueError("epilogue must return one tensor, with a row for each row of acc")
    if (row := list(outline.row_shapes[0])) != [down._cell.k]:
        raise ValueError(
            f"epilogue makes rows of shape {row} from gate_up {list(gate_up.shape)}; "
            f"for down {list(down.shape)} they must be [{down._cell.k}]"
        )
    if outline.dtypes[0] not in (None, dtype_name(x)):
        raise TypeError(f"epilogue returns {outline.dtypes[0]}; it must leave the rounding to moe")
    return outline
