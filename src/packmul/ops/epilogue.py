"""The epilogue of a call: its checks, its graph, and how it runs where no kernel can fuse it."""

import numbers
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from packmul.epilogues.gates import is_fixed
from packmul.epilogues.graph import MAX_TENSORS, TYPES
from packmul.epilogues.matching import (
    Failure,
    Function,
    Operand,
    Outline,
    Reading,
    find_outline,
    fold,
    match,
    promoted_dtype,
)
from packmul.kernels.launch import Buffer
from packmul.weight.checks import check_dense

Result = Tensor | tuple[Tensor, ...]

_DTYPES = {getattr(torch, name) for name in TYPES}


def trace(
    function: Function, n: int, lead: Sequence[int] | None, operands: Sequence[Operand]
) -> tuple[Outline, Sequence[Reading], list[Operand]]:
    """Returns the function's graph, how it reads its operands, and those folded for `[M, N]` sums.

    `lead` is x's shape without K. If it is None, no dimension of an operand counts tokens.
    """
    attempt: Any = find_outline
    if is_dynamo_compiling():  # these modules import Dynamo, which is slow
        if is_fixed(function) and not operands:
            from packmul.epilogues.constants import fixed_outline as attempt
        else:
            from packmul.epilogues.dynamo import guarded_outline as attempt
    if lead is not None and operands:
        outline, readings = match(function, operator.index(n), lead, operands, attempt)
        pairs = zip(operands, readings, strict=True)
        return outline, readings, [fold(operand, how, lead) for operand, how in pairs]
    shapes = [each.shape if isinstance(each, Tensor) else () for each in operands]
    sizes = tuple([tuple([operator.index(size) for size in shape]) for shape in shapes])
    dtypes = tuple([promoted_dtype(each) for each in operands])
    outline = attempt(function, operator.index(n), sizes, dtypes)
    if isinstance(outline, Failure):
        raise outline.error()
    return outline, [Reading()] * len(operands), [*operands]


def run_in_torch(
    function: Function,
    outline: Outline,
    acc: Tensor,
    operands: Sequence[Tensor],
    readings: Sequence[Reading],
    batch_invariant: bool,
) -> list[Tensor]:
    def apply(acc: Tensor, operands: Sequence[Tensor]) -> list[Tensor]:
        results = function(acc, *[each.to(promoted_dtype(each)) for each in operands])
        return [results] if isinstance(results, Tensor) else list(results)

    # On a CPU, torch's bits depend on an element's place in a vector. On a GPU, only sums do.
    if not (batch_invariant and (acc.is_cpu or outline.has_sums) and len(acc) > 1):
        return apply(acc, operands)
    pairs = list(zip(operands, readings, strict=True))
    rows = [
        apply(row.clone(), [t.narrow(how.start, i, 1) if how.stop else t for t, how in pairs])
        for i, row in enumerate(acc.split(1))
    ]
    # A function that calls `squeeze()` drops the dimension of a single token.
    results = zip(zip(*rows, strict=True), outline.row_shapes, strict=True)
    return [torch.stack([part.reshape(shape) for part in parts]) for parts, shape in results]


def as_result(
    results: Sequence[Tensor],
    outline: Outline,
    lead: Sequence[int],
    out: Tensor | None,
    out_dtype: torch.dtype,
) -> Result:
    """Gives the results for `[M, N]` sums the dtypes, shapes and place that are asked for."""
    pairs = zip(results, outline.dtypes, strict=True)
    results = [y if own else y.to(out_dtype) for y, own in pairs]
    # This also restores the dimension of a single token, which `squeeze()` drops in torch.
    kinds = zip(results, outline.leads_with_tokens, outline.row_shapes, strict=True)
    results = [
        y.view((*lead, *row)) if by_token and (len(lead) != 1 or y.dim() <= len(row)) else y
        for y, by_token, row in kinds
    ]
    if out is not None:
        check_fit(out, results)
        results = [out.copy_(results[0])]
    return results[0] if outline.single else tuple(results)


def check_epilogue(
    function: Function | None, operands: Sequence[Operand], device: torch.device | None
) -> None:
    if function is not None and not callable(function):
        raise TypeError(f"epilogue is {function!r}; it must be a function of acc, or None")
    if not isinstance(operands, tuple | list):
        raise TypeError(
            f"operands is a {type(operands).__name__}; it must be a tuple, such as (residual,)"
        )
    if function is None and operands:
        raise TypeError("operands are given, but epilogue is None; they are its arguments")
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


def check_invariance(outline: Outline, batch_invariant: bool) -> None:
    if batch_invariant and not outline.keeps_tokens_apart:
        raise ValueError(
            "batch_invariant is True, so each output of the epilogue must have a row for each "
            "token, which depends on that token alone"
        )


def check_fit(out: Tensor | Buffer, results: Sequence[Tensor | Buffer]) -> None:
    if len(results) != 1:
        raise ValueError(f"out is given, but the epilogue has {len(results)} outputs; omit out")
    (y,) = results
    if out.shape != y.shape:
        raise ValueError(f"out has shape {list(out.shape)}; it must be {list(y.shape)}")
    if out.dtype != y.dtype:
        raise TypeError(f"out.dtype is {out.dtype}; the epilogue gives {y.dtype} (see out_dtype)")


def as_tensor(operand: Operand, x: Tensor) -> Tensor:
    if isinstance(operand, Tensor):
        return operand
    # Of a product, torch.compile keeps the number a run-time value; `full` would fix it.
    return x.new_ones((), dtype=promoted_dtype(operand)) * operand
