"""Finds the graph for a call.

Nothing says which dimensions of an operand count tokens: `[4096]` may be one value a channel or,
if M is 4096 too, one a token. So the possible readings are tried, the likeliest first, until the
function can be fused. Symbolic sizes are compared by their present values, and only the reading
that wins puts guards on them.
"""

import functools
import operator
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import SymInt, Tensor
from torch.compiler import is_dynamo_compiling

from packmul.epilogues.bytecode import Opaque
from packmul.epilogues.fingerprint import fingerprint, is_unchanged
from packmul.epilogues.gates import gate_graph, is_gate
from packmul.epilogues.graph import Graph
from packmul.epilogues.views import TOKENS, Shape, Unfusable, resolve

Function = Callable[..., Any]
Operand = Tensor | float

_MAX_ATTEMPTS = 256
_MAX_TABLE_ROWS = 16
_MAX_GRAPHS = 1 << 12


class Failure(NamedTuple):
    """Says why a function has no graph, in values that Dynamo takes for constants."""

    message: str
    is_misfit: bool  # torch itself refuses these shapes
    steps: int  # how far the attempt came
    operands: tuple[int, ...]  # those that it had used by then, in that order

    def error(self) -> Exception:
        return ValueError(self.message) if self.is_misfit else Unfusable(self.message)


_graphs: dict[Hashable, Graph | Failure] = {}


class Reading(NamedTuple):
    """Dimensions `start` to `stop` of an operand stand for `size`, a multiple of the tokens."""

    start: int = 0
    stop: int = 0
    size: int = TOKENS
    folds: bool = False  # they broadcast to x's leading dimensions, and merge as those do


_AS_IT_IS = Reading()


class Outline(NamedTuple):
    """Holds what torch's routes need of a graph, in values that Dynamo takes for constants."""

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

    `lead` is x's shape without K. If every attempt gives a `Failure`, the one that came furthest
    is raised.
    """
    symbolic = [tuple(each.shape) if isinstance(each, Tensor) else () for each in operands]
    shapes, present_lead = [_present(shape) for shape in symbolic], _present(lead)
    dtypes = tuple([promoted_dtype(each) for each in operands])
    choices = [_readings(shape, present_lead, n) for shape in shapes]
    ranks: dict[int, int] = {}  # of each operand's reading among its choices, if not the first
    furthest = None
    for _ in range(_MAX_ATTEMPTS):
        readings = [options[ranks.get(i, 0)] for i, options in enumerate(choices)]
        read = tuple([_read(shape, how) for shape, how in zip(shapes, readings, strict=True)])
        result = attempt(function, n, read, dtypes)
        if not isinstance(result, Failure):
            for shape, how in zip(symbolic, readings, strict=True):
                _guard(shape, how, lead)
            return result, readings
        if furthest is None or result.steps > furthest.steps:
            furthest = result
        if not (ranks := _next_ranks(ranks, choices, result.operands)):
            break
    assert furthest is not None
    raise furthest.error()


def find_graph(
    function: Function, n: int, shapes: tuple[Shape, ...], dtypes: tuple[torch.dtype, ...]
) -> Graph | Failure:
    """Traces the function unless it is known and unchanged."""
    if is_gate(function):
        return gate_graph(function, n, len(shapes))
    try:
        key = fingerprint(function), n, shapes, dtypes
    except Opaque as unseen:
        description = str(unseen)
    else:
        if (known := _graphs.get(key)) is None:
            known = _trace(function, n, shapes, dtypes)
            if len(_graphs) >= _MAX_GRAPHS:
                _graphs.clear()
            if is_unchanged(function, key[0]):  # another thread may have assigned to what it reads
                _graphs[key] = known
        return known
    graph = _trace(function, n, shapes, dtypes)
    if isinstance(graph, Graph):
        warnings.warn(
            f"the epilogue uses {description}, whose changes packmul cannot see, so it is traced "
            "on every call; read numbers from it outside, and pass them in operands",
            stacklevel=1,
        )
    return graph


def find_outline(
    function: Function, n: int, shapes: tuple[Shape, ...], dtypes: tuple[torch.dtype, ...]
) -> Outline | Failure:
    graph = find_graph(function, n, shapes, dtypes)
    return graph if isinstance(graph, Failure) else _outline(graph)


@functools.lru_cache(maxsize=256)
def _outline(graph: Graph) -> Outline:
    return Outline(
        graph.text,
        graph.single,
        tuple(output.dtype for output in graph.outputs),
        tuple(output.leads_with_tokens for output in graph.outputs),
        tuple(output.shape[1:] for output in graph.outputs),
        graph.keeps_tokens_apart,
        any(node.op.endswith("sum") for node in graph.nodes),
    )


def fold(operand: Operand, reading: Reading, lead: Sequence[int]) -> Operand:
    """Shapes an operand for an `[M, N]` result. It copies only if the strides demand it."""
    if not reading.folds or not isinstance(operand, Tensor):
        return operand
    return operand.expand(*lead, *operand.shape[reading.stop :]).flatten(0, len(lead) - 1)


def promoted_dtype(operand: Operand) -> torch.dtype:
    if isinstance(operand, Tensor):
        return torch.float32 if operand.is_floating_point() else operand.dtype
    return torch.bool if isinstance(operand, bool) else torch.float32


def _trace(
    function: Function, n: int, shapes: tuple[Shape, ...], dtypes: tuple[torch.dtype, ...]
) -> Graph | Failure:
    # Importing the tracer takes a second, which a program that never traces should not pay.
    from packmul.epilogues.lowering import lower
    from packmul.epilogues.tracing import Misfit, Progress

    progress = Progress()
    try:
        graph: Graph = lower(function, n, shapes, dtypes, progress)
    except (Misfit, Unfusable) as error:
        return Failure(str(error), isinstance(error, Misfit), progress.steps, progress.operands)
    return graph


def _readings(shape: Sequence[int], lead: Sequence[int], n: int) -> list[Reading]:
    m, folded = _product(lead), []
    if len(lead) > 1:
        # Like x, as in [B, T, N] or [B, T]; or by broadcasting, as in [B, 1, N] or [T, N].
        for count in (len(shape) - 1, len(lead)):
            if 0 < count <= min(len(shape), len(lead)) and (count > 1 or shape[0] != 1):
                pairs = zip(shape[:count], lead[len(lead) - count :], strict=True)
                if all(size == full or size == 1 for size, full in pairs):
                    folded.append(Reading(0, count, folds=True))
    single = [Reading(i, i + 1) for i, size in enumerate(shape) if size == m]
    if any(_may_be_a_table(shape[: how.stop], n) for how in folded):
        return [_AS_IT_IS, *folded, *single]
    if len(shape) != 1:
        return [*folded, *single, _AS_IT_IS]
    if shape[0] == 1 or shape[0] == n or 2 * shape[0] == n:
        return [_AS_IT_IS, *single]
    flat = [Reading(0, 1, TOKENS * width) for width in (n, n // 2) if shape[0] == m * width]
    return [*single, *flat, _AS_IT_IS]


def _may_be_a_table(sizes: Sequence[int], n: int) -> bool:
    """Tells whether leading sizes that suit x's could as well count heads, or a table's rows.

    The function sees a folded operand in another shape, where it may fit too and mean something
    else. Finding out costs a trace for each shape.
    """
    count = _product(sizes)
    return count > 1 and (count <= _MAX_TABLE_ROWS or n % count == 0)


def _next_ranks(
    ranks: dict[int, int], choices: Sequence[Sequence[Reading]], suspects: Sequence[int]
) -> dict[int, int]:
    """Backtracks to the last suspect that has another reading. The result is empty if none has."""
    for place in reversed(range(len(suspects))):
        operand = suspects[place]
        if (rank := ranks.get(operand, 0) + 1) < len(choices[operand]):
            return {**{i: ranks.get(i, 0) for i in suspects[:place]}, operand: rank}
    return {}


def _read(shape: Sequence[int], reading: Reading) -> Shape:
    before, after = shape[: reading.start], shape[reading.stop :]
    return (*before, reading.size, *after) if reading.stop else tuple(after)


def _guard(shape: Sequence[int], reading: Reading, lead: Sequence[int]) -> None:
    """Ties a symbolic count of tokens to x's, as `fold` does too, and fixes the other sizes."""
    for size in (*shape[: reading.start], *shape[reading.stop :]):
        operator.index(size)
    counts_tokens = reading.stop and not reading.folds
    if counts_tokens and shape[reading.start] != resolve(reading.size, _product(lead)):
        raise RuntimeError("an operand's size has changed")  # only a branch leaves a guard


def _present(sizes: Sequence[int]) -> Shape:
    if is_dynamo_compiling():
        from packmul.epilogues.dynamo import dynamo_hint  # it imports Dynamo, which is slow

        hints = [dynamo_hint(size) for size in sizes]
    else:
        hints = [size.node.hint if isinstance(size, SymInt) else size for size in sizes]
    pairs = zip(sizes, hints, strict=True)
    return tuple([size if hint is None else int(hint) for size, hint in pairs])


def _product(sizes: Sequence[int]) -> int:
    product = 1
    for size in sizes:
        product *= size
    return product
