"""Finds the graph for a call.

Nothing says which dimensions of an operand count tokens: `[4096]` may be one value a channel or,
if M is 4096 too, one a token. So the possible readings are tried, the likeliest first, until the
function's shapes fit. Dynamo follows this code, with symbolic sizes.
"""

import functools
import itertools
import operator
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from packmul.epilogues.fingerprint import Opaque, fingerprint
from packmul.epilogues.gates import gate_graph, is_gate
from packmul.epilogues.graph import Graph
from packmul.epilogues.views import TOKENS, Shape

Function = Callable[..., Any]
Operand = Tensor | float

_MAX_READINGS = 64
_MAX_GRAPHS = 1 << 12

_graphs: dict[Hashable, Graph | str] = {}


class Reading(NamedTuple):
    """Dimensions `start` to `stop` of an operand stand for `size`, a multiple of the tokens."""

    start: int = 0
    stop: int = 0
    size: int = TOKENS
    folds: bool = False  # they broadcast to x's leading dimensions, and merge as those do


_AS_IT_IS = Reading()


class Outline(NamedTuple):
    """What the routes through torch need of a graph, in values that Dynamo takes for constants."""

    text: str
    single: bool
    dtypes: tuple[str | None, ...]  # of each output
    leads_with_tokens: tuple[bool, ...]
    row_shapes: tuple[Shape, ...]  # without the first dimension
    keeps_tokens_apart: bool
    has_sums: bool


def match(
    function: Function,
    n: int,
    lead: Sequence[int],
    operands: Sequence[Operand],
    attempt: Callable[..., Any],
) -> tuple[Any, Sequence[Reading]]:
    """Returns the first graph that `attempt(function, n, shapes, dtypes)` gives, and its readings.

    `lead` is x's shape without K. An attempt that fails gives a string, which says why.
    """
    shapes = [tuple(each.shape) if isinstance(each, Tensor) else () for each in operands]
    dtypes = tuple([promoted_dtype(each) for each in operands])
    choices = [_readings(shape, lead, n) for shape in shapes]
    first_failure = None
    for readings in _combinations(choices):
        read = tuple([_read(shape, how) for shape, how in zip(shapes, readings, strict=True)])
        result = attempt(function, n, read, dtypes)
        if not isinstance(result, str):
            return result, readings
        first_failure = first_failure or result
    raise ValueError(first_failure)


def find_graph(
    function: Function, n: int, shapes: tuple[Shape, ...], dtypes: tuple[torch.dtype, ...]
) -> Graph | str:
    """Traces the function unless it is known and unchanged. A string says why shapes do not fit."""
    if is_gate(function):
        return gate_graph(function, n, len(shapes))
    try:
        key = fingerprint(function), n, shapes, dtypes
    except Opaque as unseen:
        graph = _trace(function, n, shapes, dtypes)
        warnings.warn(
            f"the epilogue uses {unseen}, whose changes packmul cannot see, so it is traced on "
            "every call; read numbers from it outside, and pass them in operands",
            stacklevel=1,
        )
        return graph
    if (known := _graphs.get(key)) is None:
        if len(_graphs) >= _MAX_GRAPHS:
            _graphs.clear()
        known = _graphs[key] = _trace(function, n, shapes, dtypes)
    return known


def find_outline(
    function: Function, n: int, shapes: tuple[Shape, ...], dtypes: tuple[torch.dtype, ...]
) -> Outline | str:
    graph = find_graph(function, n, shapes, dtypes)
    return graph if isinstance(graph, str) else _outline(graph)


@functools.lru_cache(maxsize=256)
def _outline(graph: Graph) -> Outline:
    return Outline(
        graph.text,
        graph.single,
        tuple(output.dtype for output in graph.outputs),
        tuple(output.leads_with_tokens for output in graph.outputs),
        tuple(output.shape[1:] for output in graph.outputs),
        graph.keeps_tokens_apart,
        any(node.op == "sum" for node in graph.nodes),
    )


def fold(operand: Operand, reading: Reading, lead: Sequence[int]) -> Operand:
    """The operand as it goes with an `[M, N]` result. This copies only if its strides demand it."""
    if not reading.folds or not isinstance(operand, Tensor):
        return operand
    return operand.expand(*lead, *operand.shape[reading.stop :]).flatten(0, len(lead) - 1)


def promoted_dtype(operand: Operand) -> torch.dtype:
    if isinstance(operand, Tensor):
        return torch.float32 if operand.is_floating_point() else operand.dtype
    return torch.bool if isinstance(operand, bool) else torch.float32


def _trace(
    function: Function, n: int, shapes: tuple[Shape, ...], dtypes: tuple[torch.dtype, ...]
) -> Graph | str:
    # Importing the tracer takes a second, which a program that never traces should not pay.
    from packmul.epilogues.lowering import lower
    from packmul.epilogues.tracing import Misfit

    try:
        return lower(function, n, shapes, dtypes)
    except Misfit as misfit:
        return str(misfit)


def _readings(shape: Sequence[int], lead: Sequence[int], n: int) -> list[Reading]:
    m = 1
    for size in lead:
        m *= size
    folded = []
    if len(lead) > 1:
        # Like x, as in [B, T, N] or [B, T]; or by broadcasting, as in [B, 1, N] or [T, N].
        for count in (len(shape) - 1, len(lead)):
            if 0 < count <= min(len(shape), len(lead)) and (count > 1 or shape[0] != 1):
                pairs = zip(shape[:count], lead[len(lead) - count :], strict=True)
                if all(size == full or size == 1 for size, full in pairs):
                    folded.append(Reading(0, count, folds=True))
    single = [Reading(i, i + 1) for i, size in enumerate(shape) if size == m]
    if len(shape) != 1:
        return [*folded, *single, _AS_IT_IS]
    if shape[0] == 1 or shape[0] == n or 2 * shape[0] == n:
        return [_AS_IT_IS, *single]
    flat = [Reading(0, 1, TOKENS * width) for width in (n, n // 2) if shape[0] == m * width]
    return [*single, *flat, _AS_IT_IS]


def _combinations(choices: Sequence[Sequence[Reading]]) -> list[list[Reading]]:
    """One choice for each operand. Those with the fewest unlikely choices come first."""
    ranks: list[tuple[int, ...]] = [()]
    for options in choices:
        longer = [(*rank, i) for rank, i in itertools.product(ranks, range(len(options)))]
        ranks = sorted(longer, key=sum)[:_MAX_READINGS]
    return [[choices[j][i] for j, i in enumerate(rank)] for rank in ranks]


def _read(shape: Sequence[int], reading: Reading) -> Shape:
    # Under Dynamo, `index` fixes a symbolic size at its present value.
    before = [operator.index(size) for size in shape[: reading.start]]
    after = [operator.index(size) for size in shape[reading.stop :]]
    return (*before, reading.size, *after) if reading.stop else tuple(after)
