"""An epilogue as a small graph of values, each a function of a token and a channel.

A graph has no shapes inside it. Views have been folded into the `Access` of each load and store,
and a narrower value, such as a gate or a group's maximum, is one that stays the same over a *span*
of adjacent channels.
"""

import functools
import json
import math
import struct
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from packmul.epilogues.views import TOKENS, Shape, shape_text, size_text

REDUCTIONS = ("sum", "amax", "amin")
GROUP_REDUCTIONS = tuple(f"group_{op}" for op in REDUCTIONS)
ROW_REDUCTIONS = tuple(f"row_{op}" for op in REDUCTIONS)
MIN_VECTOR_CHANNELS = 4
MAX_TENSORS = 32  # in and out each, which keeps a kernel's parameter well under its 4 KB


TYPES = {
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "float8_e4m3fn": "F8E4M3",
    "float8_e5m2": "F8E5M2",
    "int8": "S8",
    "uint8": "U8",
    "bool": "Bool",
}
"""An epilogue can load, round to and store these dtypes, each of which fp32 holds exactly. The
values name their structs in kernels/ptx/."""


class Term(NamedTuple):
    """Adds `channel // span % size * step` to the index along `axis`."""

    span: int  # 0 stands for the token instead
    size: int  # 0 if it never wraps
    axis: int
    step: int

    def __str__(self) -> str:
        text = "channel" if self.span else "token"
        text += f" / {self.span}" if self.span > 1 else ""
        text += f" % {self.size}" if self.size else ""
        return text if self.step == 1 else f"{text} * {size_text(self.step)}"


class Access(NamedTuple):
    """Says which element of an operand or an output belongs to a token and a channel."""

    tensor: int  # its place among the operands, or among the outputs
    starts: tuple[int, ...]  # for each axis
    terms: tuple[Term, ...]  # by span

    @property
    def by_token(self) -> bool:
        return any(term.span == 0 for term in self.terms)

    @property
    def channel_terms(self) -> tuple[Term, ...]:
        return tuple(term for term in self.terms if term.span)

    @property
    def span(self) -> int:
        """Counts the adjacent channels that share an element. It is 0 if all of them do."""
        return math.gcd(*(term.span for term in self.terms))

    def __str__(self) -> str:
        indices = []
        for axis, start in enumerate(self.starts):
            parts = [str(term) for term in self.terms if term.axis == axis]
            indices.append(" + ".join([*parts, str(start)] if start or not parts else parts))
        return f"{self.tensor}[{', '.join(indices)}]" if indices else str(self.tensor)


class Node(NamedTuple):
    """`op` is an element-wise function of `inputs`, or one of these:

    ==================  =========================================  ============================
    op                  value                                      numbers
    ==================  =========================================  ============================
    acc                 the fp32 sum, bias included
    tokens              M
    constant            a number                                   its fp32 bits
    load                an operand's element, by `access`
    pick                one of every few values                    of how many, which one
    half                one half of each aligned group, in both    the group's span, which half
    merge               each input in turn, for a span of channels that span
    group_amax, _amin   a reduction within each aligned group      the group's span
    group_sum           the same                                   that, and its input's span
    row_sum, ...        a reduction over a token's row of an       the row's length
                        operand; `access` takes it for channels
    sum, amax, amin     a reduction, known once all tiles are in   see `Extent`
    ==================  =========================================  ============================
    """

    op: str
    inputs: tuple[int, ...] = ()
    numbers: tuple[int, ...] = ()
    access: Access | None = None


class Extent(NamedTuple):
    """Names the `numbers` of a reduction's node."""

    over_tokens: int
    over_channels: int
    span: int  # of its input


class Output(NamedTuple):
    node: int
    dtype: str | None  # None is the call's `out_dtype`
    shape: Shape
    order: tuple[int, ...]  # of the dimensions in memory, the outermost first
    access: Access

    @property
    def leads_with_tokens(self) -> bool:
        """Tells whether the caller gets x's leading dimensions in place of the first."""
        return self.shape[:1] == (TOKENS,)


@dataclass(frozen=True)
class Graph:
    operands: tuple[Shape, ...]
    nodes: tuple[Node, ...]  # inputs come before their users
    outputs: tuple[Output, ...]
    single: bool  # the function returns a tensor, not a tuple

    def __hash__(self) -> int:
        return hash(self.text)

    @functools.cached_property
    def text(self) -> str:
        """Spells out all of the graph, for an operator's argument. `parse` reads it."""
        fields = self.operands, self.nodes, self.outputs, self.single
        return json.dumps(fields, separators=(",", ":"))

    @functools.cached_property
    def reductions(self) -> tuple[int, ...]:
        return tuple(i for i, node in enumerate(self.nodes) if node.op in REDUCTIONS)

    @property
    def keeps_tokens_apart(self) -> bool:
        """Tells whether each output has a row for each token, which depends on it alone."""
        extents = [Extent(*self.nodes[i].numbers) for i in self.reductions]
        return (
            all(output.leads_with_tokens for output in self.outputs)
            and not any(extent.over_tokens for extent in extents)
            and not any(node.op == "tokens" for node in self.nodes)
            and not any(size > TOKENS for shape in self.operands for size in shape)
        )

    @functools.cached_property
    def loads(self) -> dict[int, Access]:
        return {i: node.access for i, node in enumerate(self.nodes) if node.access}

    @functools.cached_property
    def tile_nodes(self) -> tuple[int, ...]:
        """Lists the nodes that the matmul's own kernel evaluates."""
        early = [output.node for output in self.outputs if not self.is_total(output)]
        return ancestors(self.nodes, [*early, *self.reductions])

    @functools.cached_property
    def tile_rows(self) -> tuple[int, ...]:
        """Lists those among them that reduce rows of operands."""
        return tuple(i for i in self.tile_nodes if self.nodes[i].op in ROW_REDUCTIONS)

    @functools.cached_property
    def group_span(self) -> int:
        """This is the span of the widest group, which has to lie within one warp."""
        ops = "half", *GROUP_REDUCTIONS
        return max((node.numbers[0] for node in self.nodes if node.op in ops), default=1)

    @property
    def vector_channels(self) -> int:
        """Counts the adjacent channels that a thread takes at once."""
        return max(MIN_VECTOR_CHANNELS, self.group_span // 32)

    def is_gate(self, n: int) -> bool:
        """Tells whether all it does is to make one value of each two adjacent sums, out of `n`."""
        output, *others = self.outputs
        is_matrix = output._replace(dtype=None) == matrix_output(output.node, n, span=2)
        moves = {
            (op, numbers[0]) for op, _, numbers, _ in self.nodes if numbers and op != "constant"
        }
        is_local = moves == {("pick", 2)}
        return is_matrix and is_local and self.keeps_tokens_apart and not (others or self.loads)

    def vector_count(self, span: int) -> int:
        """Counts the elements in a vector of a value with this span."""
        return self.vector_channels // math.gcd(self.vector_channels, span)

    def is_total(self, output: Output) -> bool:
        """Tells whether the output has to wait for all tiles."""
        return any(i in self.reductions for i in self.total_nodes(output))

    def total_nodes(self, output: Output) -> tuple[int, ...]:
        """Lists the nodes between the reductions and an output, both included."""
        return ancestors(self.nodes, [output.node], stop_at=REDUCTIONS)

    def __str__(self) -> str:
        lines = [f"v{i} = {_node_text(node)}" for i, node in enumerate(self.nodes)]
        for output in self.outputs:
            kind = f"{output.dtype or 'out_dtype'} {shape_text(output.shape)}"
            lines.append(f"output{output.access} = v{output.node}  # {kind}")
        return "\n".join(lines)


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> Graph:
    def tuples(value: Any) -> Any:
        return tuple(map(tuples, value)) if isinstance(value, list) else value

    def access(fields: Any) -> Any:
        return fields and Access(fields[0], fields[1], tuple(map(Term._make, fields[2])))

    operands, nodes, outputs, single = tuples(json.loads(text))
    nodes = tuple(Node._make((*fields, access(at))) for *fields, at in nodes)
    outputs = tuple(Output._make((*fields, access(at))) for *fields, at in outputs)
    return Graph(operands, nodes, outputs, single)


class Builder:
    """Collects nodes. Equal nodes are one, so a repeated subexpression is evaluated once."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self._ids: dict[Node, int] = {}

    def add(
        self, op: str, *inputs: int, numbers: Iterable[int] = (), access: Access | None = None
    ) -> int:
        node = Node(op, inputs, tuple(numbers), access)
        if node not in self._ids:
            self._ids[node] = len(self.nodes)
            self.nodes.append(node)
        return self._ids[node]

    def constant(self, value: float) -> int:
        try:
            packed = struct.pack("<f", value)
        except OverflowError:
            packed = struct.pack("<f", math.inf if value > 0 else -math.inf)
        return self.add("constant", numbers=struct.unpack("<I", packed))

    def rewrite(self, root: int, ops: Sequence[str], replace: Callable[[Node], int]) -> int:
        """Rebuilds `root`, with `replace(node)` in place of the nearest of those `ops`."""
        new: dict[int, int] = {}
        for i in ancestors(self.nodes, [root], stop_at=ops):
            op, inputs, numbers, access = node = self.nodes[i]
            if op in ops:
                new[i] = replace(node)
            else:
                new[i] = self.add(op, *map(new.__getitem__, inputs), numbers=numbers, access=access)
        return new[root]

    def finish(self, operands: Sequence[Shape], outputs: Sequence[Output], single: bool) -> Graph:
        """Keeps what the outputs need."""
        kept = ancestors(self.nodes, [output.node for output in outputs])
        new = {old: i for i, old in enumerate(kept)}
        nodes = (self.nodes[i] for i in kept)
        return Graph(
            tuple(operands),
            tuple(node._replace(inputs=tuple(new[i] for i in node.inputs)) for node in nodes),
            tuple(output._replace(node=new[output.node]) for output in outputs),
            single,
        )


def ancestors(
    nodes: Sequence[Node], roots: Iterable[int], stop_at: Sequence[str] = ()
) -> tuple[int, ...]:
    """Returns the roots and all that they need, in order."""
    found, pending = set(), list(roots)
    while pending:
        if (i := pending.pop()) not in found:
            found.add(i)
            pending += () if nodes[i].op in stop_at else nodes[i].inputs
    return tuple(sorted(found))


def matrix_output(node: int, n: int, span: int) -> Output:
    """Describes an epilogue's only output, a plain `[M, n / span]` matrix."""
    terms = Term(0, 0, 0, 1), Term(span, 0, 1, 1)
    return Output(node, None, (TOKENS, n // span), (0, 1), Access(0, (0, 0), terms))


def constant_value(node: Node) -> float:
    value: float = struct.unpack("<f", struct.pack("<I", *node.numbers))[0]
    return value


def _node_text(node: Node) -> str:
    inputs = ", ".join(f"v{i}" for i in node.inputs)
    match node.op:
        case "acc" | "tokens":
            return node.op
        case "constant":
            return f"{constant_value(node):.9g}"
        case "load":
            return f"operand{node.access}"
        case "pick":
            return "{0}[{2}::{1}]".format(inputs, *node.numbers)
        case "half":
            return "half {2} of each {1} channels of {0}".format(inputs, *node.numbers)
        case "merge":
            return f"{inputs} in turn, for {node.numbers[0]} channels each"
        case op if op in GROUP_REDUCTIONS:
            return f"{op.removeprefix('group_')}({inputs}) over each {node.numbers[0]} channels"
        case op if op in ROW_REDUCTIONS:
            return (
                f"{op.removeprefix('row_')}(operand{node.access}) for channel < {node.numbers[0]}"
            )
        case op if op in REDUCTIONS:
            axes = zip(("tokens", "channels"), node.numbers, strict=False)
            return f"{op}({inputs}) over {' and '.join(name for name, over in axes if over)}"
    return f"{node.op}({inputs})"
