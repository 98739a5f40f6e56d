"""`linear` with an epilogue: checks the operands, and picks a kernel, an operator or torch."""

import numbers
import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from packmul.epilogues.bytecode import Opaque
from packmul.epilogues.fingerprint import fingerprint
from packmul.epilogues.graph import MAX_TENSORS, TYPES
from packmul.epilogues.matching import (
    Function,
    Operand,
    Reading,
    find_graph,
    find_outline,
    fold,
    match,
    promoted_dtype,
)
from packmul.epilogues.views import Shape, Unfusable, resolve
from packmul.kernels.epilogue.traced import FusedEpilogue
from packmul.layouts.tiles import TiledLayout
from packmul.ops import bindings, operators
from packmul.ops.bindings import Binding
from packmul.ops.inputs import Inputs
from packmul.ops.routing import by_offsets
from packmul.weight.checks import PLAIN_TYPES, check_dense
from packmul.weight.tensor import Weight

Result = Tensor | tuple[Tensor, ...]

_DTYPES = {getattr(torch, name) for name in TYPES}


class Product(NamedTuple):
    """The checked arguments of the matmul itself, as operators.py describes them."""

    x: Tensor
    w: Weight
    bias: Tensor | None
    x_scales: Tensor | None
    offsets: Tensor | None


def linear(
    product: Product,
    function: Function | None,
    operands: Sequence[Operand],
    out: Tensor | None,
    out_dtype: torch.dtype,
    batch_invariant: bool,
    config: str | None,
    direct: bool,
    needs_grad: bool,
) -> Result:
    """Takes arguments that are checked, apart from `function`, `operands` and `out`.

    `direct` says that no tracer or subclass needs to see the call.
    """
    x, w, bias, x_scales, offsets = product
    data, layout = w._packed, w._cell.layout
    options = batch_invariant, config
    key = binding = None
    if direct and not needs_grad and type(layout) is TiledLayout:
        key = _key(x, layout.n, function, operands, out_dtype)
        binding = bindings.find(key)

    # Only a checked call leaves a binding, and its key holds all that the checks look at.
    if binding is None or out is not None:
        function = check_epilogue(function, operands, data.device)
        tensors = [each for each in (*operands, out) if isinstance(each, Tensor)]
        direct = direct and all(type(each) in PLAIN_TYPES for each in tensors)
        if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
            needs_grad = True
        if out is not None:
            _check_out(out, data.device, needs_grad)
        fuses = type(layout) is TiledLayout and not needs_grad and x.numel() > 0
        if not (fuses and direct):
            route = "fused" if fuses else "direct" if direct and not needs_grad else "recorded"
            return _through_torch(product, function, operands, out, out_dtype, *options, route)
        binding = binding or _bind(x, layout.n, function, operands, out_dtype)
        # Another thread may have assigned to what the function reads, while it was traced.
        if key is not None and key == _key(x, layout.n, function, operands, out_dtype):
            bindings.keep(key, binding)

    assert type(layout) is TiledLayout
    inputs = Inputs(x, data, layout, bias, x_scales, by_offsets(offsets, x))
    results = binding.run(inputs, operands, out, *options)
    return results[0] if binding.graph.single else tuple(results)


def _through_torch(
    product: Product,
    function: Function,
    operands: Sequence[Operand],
    out: Tensor | None,
    out_dtype: torch.dtype,
    batch_invariant: bool,
    config: str | None,
    route: str,
) -> Result:
    """The route is the `fused` operator, or a matmul, `direct` or `recorded`, and the function."""
    x, w, bias, x_scales, offsets = product
    data, layout, lead = w._packed, w._cell.layout, x.shape[:-1]
    outline, readings = match(function, operator.index(layout.n), lead, operands, outliner())
    bindings.check_invariance(outline.keeps_tokens_apart, batch_invariant)
    pairs = zip(operands, readings, strict=True)
    tensors = [as_tensor(fold(operand, how, lead), x) for operand, how in pairs]
    tokens, options = x.reshape(-1, x.shape[-1]), (batch_invariant, config, x_scales, offsets)
    if route == "fused":
        results = operators.fused_linear(
            tokens, data, w._cell.text, bias, outline.text, tensors, out_dtype, *options
        )
    else:
        if route == "direct":
            acc = operators.run(tokens, data, layout, bias, None, torch.float32, *options)
        else:
            acc = operators.linear(tokens, data, w._cell.text, bias, torch.float32, *options)
        # On a CPU, torch's bits depend on an element's place in a vector. On a GPU, only sums do.
        apart = batch_invariant and (acc.is_cpu or outline.has_sums) and len(acc) > 1
        results = _unfused(function, acc, tensors, readings, outline.row_shapes if apart else None)

    results = [
        y if own else y.to(out_dtype) for y, own in zip(results, outline.dtypes, strict=True)
    ]
    # This also restores the dimension of a single token, which `squeeze()` drops in torch.
    kinds = zip(results, outline.leads_with_tokens, outline.row_shapes, strict=True)
    results = [
        y.view((*lead, *row)) if by_token and (len(lead) != 1 or y.dim() <= len(row)) else y
        for y, by_token, row in kinds
    ]
    if out is not None:
        bindings.check_fit(out, results)
        results = [out.copy_(results[0])]
    return results[0] if outline.single else tuple(results)


def _unfused(
    function: Function,
    acc: Tensor,
    operands: Sequence[Tensor],
    readings: Sequence[Reading],
    row_shapes: Sequence[Shape] | None,
) -> list[Tensor]:
    """With the shape of a row of each result, it goes token by token."""

    def apply(acc: Tensor, operands: Sequence[Tensor]) -> list[Tensor]:
        results = function(acc, *[each.to(promoted_dtype(each)) for each in operands])
        return [results] if isinstance(results, Tensor) else list(results)

    if row_shapes is None:
        return apply(acc, operands)
    pairs = list(zip(operands, readings, strict=True))
    rows = [
        apply(row.clone(), [t.narrow(how.start, i, 1) if how.stop else t for t, how in pairs])
        for i, row in enumerate(acc.split(1))
    ]
    # A function that calls `squeeze()` drops the dimension of a single token.
    results = zip(zip(*rows, strict=True), row_shapes, strict=True)
    return [torch.stack([part.reshape(shape) for part in parts]) for parts, shape in results]


def fused_epilogue(
    x: Tensor,
    n: int,
    epilogue: Function | None,
    operands: Sequence[Operand],
    out_dtype: torch.dtype,
) -> FusedEpilogue:
    """What the kernel of this call is compiled for. The tensors may be on any device."""
    function = check_epilogue(epilogue, operands, device=None)
    return _bind(x, n, function, operands, out_dtype).epilogue


def resized_operands(
    w: Weight, epilogue: Function | None, operands: Sequence[Operand], m: int
) -> tuple[Operand, ...]:
    """Operands like these, which suit some token count or other, for an `[m, K]` x."""
    function = check_epilogue(epilogue, operands, device=None)
    shapes = [tuple(each.shape) for each in operands if isinstance(each, Tensor)]
    leads = [shape[:-1] for shape in shapes if len(shape) > 2]
    leads += [(size,) for shape in shapes for size in shape]
    failures = []
    for lead in dict.fromkeys([*leads, (m,)]):
        try:
            _, readings = match(function, w.shape[-2], lead, operands, find_graph)
        except (ValueError, Unfusable) as failure:
            failures.append(failure)
        else:
            pairs = zip(operands, readings, strict=True)
            return tuple(_resized(fold(operand, how, lead), how, m) for operand, how in pairs)
    raise failures[0]


def _resized(operand: Operand, reading: Reading, m: int) -> Operand:
    if not reading.stop or not isinstance(operand, Tensor):
        return operand
    shape = list(operand.shape)
    shape[reading.start] = resolve(reading.size, m)
    order = operand.dim_order()
    resized = torch.empty_permuted(shape, order, dtype=operand.dtype, device=operand.device)
    return resized.copy_(operand.detach().narrow(reading.start, 0, 1))


def _key(
    x: Tensor, n: int, function: object, operands: Sequence[Operand], out_dtype: torch.dtype
) -> Hashable | None:
    """None for a function that cannot be watched, and for operands that need a closer look."""
    if type(operands) is not tuple and type(operands) is not list:
        return None
    try:
        context = x.shape, x.device, n, out_dtype, torch.is_grad_enabled()
        return fingerprint(function), context, *map(bindings.operand_key, operands)
    except Opaque:
        return None


def _bind(
    x: Tensor, n: int, function: Function, operands: Sequence[Operand], out_dtype: torch.dtype
) -> Binding:
    graph, readings = match(function, n, x.shape[:-1], operands, find_graph)
    return Binding(graph, n, x.shape[:-1], operands, readings, out_dtype)


def outliner() -> Any:
    if is_dynamo_compiling():
        from packmul.ops.compiling import guarded_outline  # it imports Dynamo, which is slow

        return guarded_outline
    return find_outline


def check_epilogue(
    function: Function | None, operands: Sequence[Operand], device: torch.device | None
) -> Function:
    if function is None:
        raise TypeError("operands are given, but epilogue is None; they are its arguments")
    if not callable(function):
        raise TypeError(f"epilogue is {function!r}; it must be a function of acc, or None")
    if not isinstance(operands, tuple | list):
        raise TypeError(
            f"operands is a {type(operands).__name__}; it must be a tuple, such as (residual,)"
        )
    if len(operands) > MAX_TENSORS:
        raise ValueError(f"operands holds {len(operands)} values; the limit is {MAX_TENSORS}")
    for i, operand in enumerate(operands):
        if isinstance(operand, Tensor):
            check_dense(f"operands[{i}]", operand)
            if operand.dtype not in _DTYPES:
                raise TypeError(
                    f"operands[{i}].dtype is {operand.dtype}; it must be one of {', '.join(TYPES)}"
                )
            if operand.device != device and device is not None:
                raise ValueError(
                    f"operands[{i}] is on {operand.device}; it must be with the weight, on {device}"
                )
        elif not isinstance(operand, float | numbers.Real):
            raise TypeError(
                f"operands[{i}] is a {type(operand).__name__}; it must be a tensor or a number"
            )
    return function


def _check_out(out: Tensor, device: torch.device, needs_grad: bool) -> None:
    if check_dense("out", out).device != device:
        raise ValueError(f"out is on {out.device}; it must be with the weight, on {device}")
    if needs_grad:
        raise ValueError("out is given, but an argument requires grad; omit out, or use no_grad()")


def as_tensor(operand: Operand, x: Tensor) -> Tensor:
    if isinstance(operand, Tensor):
        return operand
    # Of a product, torch.compile keeps the number a run-time value; `full` would fix it.
    return x.new_ones((), dtype=promoted_dtype(operand)) * operand
