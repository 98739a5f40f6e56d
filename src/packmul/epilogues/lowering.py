"""Turns a traced ATen graph into a `Graph`, one operator at a time."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import SymInt, Tensor, fx
from torch.multiprocessing.reductions import StorageWeakRef

from packmul._torch import isolated
from packmul.epilogues.elementwise import RULES, Argument
from packmul.epilogues.graph import MAX_TENSORS, TYPES, Graph, Output
from packmul.epilogues.tracing import MAX_OPERATIONS, Progress, cannot_fuse, trace
from packmul.epilogues.values import ELEMENTS, Value, Values
from packmul.epilogues.views import TOKENS, Shape, Unfusable
from packmul.formats.scheme import dtype_name

_RESHAPES = {"view", "_unsafe_view", "reshape", "squeeze", "unsqueeze"}
_COPIES = {"clone", "alias", "detach", "_to_copy"}
_REDUCTIONS = {"sum": "sum", "mean": "sum", "amax": "amax", "amin": "amin"}
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
_FILLS = {"zeros": 0, "ones": 1, "full": None, "scalar_tensor": None}
# Python's arithmetic on M, by the names of sympy's functions.
_FORMULAS = {
    **{"Add": "add", "Mul": "mul", "Max": "maximum", "Min": "minimum", "Abs": "abs"},
    **dict.fromkeys(["IntTrueDiv", "FloatTrueDiv"], "div"),
    **dict.fromkeys(["Pow", "FloatPow", "PowByNatural"], "pow"),
    **{"FloorToInt": "floor", "CeilToInt": "ceil", "TruncToInt": "trunc", "RoundToInt": "round"},
}

Lowered = Value | list[Value]


@torch.compiler.disable  # type: ignore[untyped-decorator]
@isolated()
def lower(
    function: Callable[..., Any],
    n: int,
    shapes: Sequence[Shape],
    dtypes: Sequence[torch.dtype],
    progress: Progress,
) -> Graph:
    """Makes the graph of `function`, for `n` channels and operands of these shapes and dtypes."""
    traced, single = trace(function, [(TOKENS, n), *shapes], [torch.float32, *dtypes], progress)
    progress.steps = MAX_OPERATIONS  # further than any attempt that fails in its trace
    lowering = _Lowering(traced, n, shapes, progress)
    graph = lowering.values.builder.finish(shapes, lowering.outputs(), single)
    for name, count in (("outputs", len(graph.outputs)), ("views of operands", len(graph.loads))):
        if count > MAX_TENSORS:
            progress.operands = ()
            raise Unfusable(f"the epilogue has {count} {name}; the limit is {MAX_TENSORS}")
    return graph


class _Lowering:
    def __init__(
        self, traced: fx.Graph, n: int, shapes: Sequence[Shape], progress: Progress
    ) -> None:
        self.values = Values(n)
        self._traced, self._progress = traced, progress
        acc, *operands = traced.find_nodes(op="placeholder")
        self._lowered: dict[fx.Node, Lowered] = {acc: self.values.acc()}
        for i, (node, shape) in enumerate(zip(operands, shapes, strict=True)):
            self._lowered[node] = self.values.operand(i, shape)
        self._operands = {_storage(node) for node in operands}
        self._writers: dict[object, fx.Node] = {}  # of each storage, the latest

    def outputs(self) -> list[Output]:
        *nodes, end = self._traced.nodes
        needed = set(end.all_input_nodes)
        for node in reversed(nodes):
            if node in needed or _writes(node):
                needed.update([node, *node.all_input_nodes])
        # Python numbers mostly end up in shapes, so they are lowered only if a value needs them.
        for node in nodes:
            if node in needed and node not in self._lowered and node.target != "formula":
                self._visit(node)

        outputs = []
        for i, node in enumerate(end.args[0]):
            tensor = node.meta["val"]
            try:
                value = self._read(node)
                is_wide = tensor.dtype == torch.float32 and value.level == ELEMENTS
                dtype = None if is_wide else dtype_name(tensor.dtype)
                outputs.append(self.values.output(i, value, dtype, _is_contiguous(tensor)))
            except Unfusable as reason:
                source = "" if node.op == "placeholder" else f", from {node.meta['site']}"
                raise cannot_fuse(f"output {i}{source}", reason) from None
        return outputs

    def _visit(self, node: fx.Node) -> None:
        self._progress.steps += 1
        try:
            self._lowered[node] = self._lower(node)
            if _writes(node):
                if _storage(node) in self._operands:
                    raise Unfusable("it writes to an operand; return the new value instead")
                self._writers[_storage(node)] = node
        except Unfusable as reason:
            self._progress.operands = node.meta["operands"]
            raise cannot_fuse(node.meta["site"], reason) from None

    def _read(self, argument: Any) -> Any:
        if not isinstance(argument, fx.Node):
            return argument
        if argument.target == "formula":
            return self._formula(argument.meta["val"].node.expr)
        if (writer := self._writers.get(_storage(argument))) and argument < writer:
            raise Unfusable(f"it reads a tensor after {writer.meta['site']} wrote to a view of it")
        return self._lowered[argument]

    def _lower(self, node: fx.Node) -> Lowered:
        if node.target == "literal":
            if node.meta["number"] is None:
                raise Unfusable("it makes a tensor of several elements; pass that in operands")
            return self.values.constant(node.meta["number"])

        name, result = _name(node), node.meta.get("val")
        args: Any = node.args
        if node.target is operator.getitem:
            value: Value = self._read(args[0])[args[1]]
            return value
        if name in ("split", "split_with_sizes", "unbind"):
            return self._split(node)
        if not isinstance(result, Tensor) and name != "_local_scalar_dense":
            raise _unknown(node)

        shape = _shape(result) if isinstance(result, Tensor) else ()
        if (fill := name.removeprefix("new_").removesuffix("_like")) in _FILLS:
            number: Any = self._read(args[-1]) if _FILLS[fill] is None else _FILLS[fill]
            return self._rounded(self._value(number), result, shape)
        if name in _REDUCTIONS or (name in ("max", "min") and len(args) == 1):
            return self._rounded(self._reduce(node, name, shape), result, shape)
        if name in RULES:
            return self._rounded(self._apply(node, name, shape), result, shape)
        if name in ("cat", "stack"):
            return self._rounded(self._concatenate(node, name, shape), result, shape)
        if name in _COPIES:
            value = self._read(args[0])
            return self._rounded(value, result, shape) if name == "_to_copy" else value
        if name == "_local_scalar_dense":
            if (value := self._read(args[0])).frame is not None:
                raise Unfusable("it takes a number where it was given a tensor that comes from acc")
            return self.values.view(value, lambda view: view.reshape(()))
        return self._view(node, name, shape)

    def _apply(self, node: fx.Node, name: str, shape: Shape) -> Value:
        result = node.meta["val"]
        if isinstance(result, Tensor) and result.dtype in (torch.int8, torch.uint8):
            raise Unfusable("it computes in integers; convert to float first")
        if "out" in node.kwargs:
            raise Unfusable("it has out; use the value that it returns")
        args = [self._read(argument) for argument in node.args]
        kwargs = {key: self._read(argument) for key, argument in node.kwargs.items()}
        return self._value(RULES[name](functools.partial(self._combine, shape), *args, **kwargs))

    def _reduce(self, node: fx.Node, name: str, shape: Shape) -> Value:
        source, *rest = node.args
        before = _shape(_tensor(source))
        dims: Any = (rest[0] if rest else None) or range(len(before))
        dims = [dim % len(before) for dim in dims] if before else []
        value = self.values.reduce(_REDUCTIONS.get(name, f"a{name}"), self._read(source), dims)
        value = self.values.view(value, lambda view: view.reshape(shape))
        if name != "mean":
            return value
        count = self._count(math.prod(before[dim] for dim in dims))
        return self.values.combine("div", [value, count], shape)

    def _view(self, node: fx.Node, name: str, shape: Shape) -> Value:
        args: Any = node.args
        if name in _RESHAPES:
            if _tensor(node).dtype != _tensor(args[0]).dtype:
                raise Unfusable("it reinterprets bits; view the output after the call")
            return self.values.view(self._read(args[0]), lambda view: view.reshape(shape))
        if name == "expand":
            return self.values.view(self._read(args[0]), lambda view: view.expand(shape))
        if name in ("t", "transpose", "permute"):
            order = list(args[1] if name == "permute" else range(len(shape)))
            if name != "permute" and shape:
                a, b = args[1:] or (0, -1)
                order[a], order[b] = order[b], order[a]
            return self.values.view(self._read(args[0]), lambda view: view.permute(order))
        if name == "select":
            dim, index = args[1], _hint(args[2])
            return self._slice(args[0], dim, index, 1, 1, shape)
        if name == "slice":
            defaults: Any = (0, 0, None, 1)
            dim, start, _, step = args[1:] + defaults[len(args) - 1 :]
            return self._slice(args[0], dim, _hint(start or 0), shape[dim], _hint(step), shape)
        raise _unknown(node)

    def _concatenate(self, node: fx.Node, name: str, shape: Shape) -> Value:
        args: Any = node.args
        dim = (args[1] if len(args) > 1 else 0) % len(shape)
        if len({_shape(_tensor(each)) for each in args[0]}) > 1:
            raise Unfusable("its pieces differ in size")
        each = (*shape[:dim], shape[dim] // len(args[0]), *shape[dim + 1 :])
        pieces = [self._read(piece) for piece in args[0]]
        if name == "stack":
            before = _shape(_tensor(args[0][0]))
            pieces = [self.values.view(x, lambda v: v.expand(before).reshape(each)) for x in pieces]
        return self.values.concatenate(pieces, dim, each)

    def _split(self, node: fx.Node) -> list[Value]:
        args: Any = node.args
        is_unbind = _name(node) == "unbind"
        (dim,) = args[1 if is_unbind else 2 :] or [0]
        pieces, start = [], 0
        for shape in map(_shape, node.meta["val"]):
            size = 1 if is_unbind else shape[dim]
            pieces.append(self._slice(args[0], dim, start, size, 1, shape))
            start += size
        return pieces

    def _slice(
        self, source: fx.Node, dim: int, start: int, size: int, step: int, shape: Shape
    ) -> Value:
        before, value = _shape(_tensor(source)), self._read(source)
        if size != before[dim]:
            start = max(0, start + before[dim]) if start < 0 else start
            value = self.values.slice(value, dim % len(before), start, size, step)
        return self.values.view(value, lambda view: view.reshape(shape))

    def _rounded(self, value: Value, result: object, shape: Shape) -> Value:
        """Gives a value the precision that torch gives the operator's result."""
        if not isinstance(result, Tensor) or result.dtype == torch.float32:
            return value
        if (name := dtype_name(result.dtype)) not in TYPES:
            raise Unfusable(f"it gives {result.dtype}, which is none of {', '.join(TYPES)}")
        op = self.values.builder.nodes[value.node].op
        if name == "bool" and (op in _COMPARISONS or op.startswith("logical_")):
            return value
        return self.values.combine(f"to_{name}", [value], shape)

    def _value(self, argument: Argument) -> Value:
        return argument if isinstance(argument, Value) else self.values.constant(argument)

    def _combine(self, shape: Shape, function: str, *inputs: Argument) -> Value:
        return self.values.combine(function, [self._value(each) for each in inputs], shape)

    def _formula(self, expression: Any) -> Argument:
        """Lowers a Python number that follows from M, which sympy has written down."""
        if expression.is_number:
            return float(expression)
        if expression.is_symbol:
            return self._count(TOKENS)
        first, *others = map(self._formula, expression.args)
        if (name := type(expression).__name__) == "ToFloat":
            return first
        if name not in _FORMULAS:
            raise Unfusable(f"it applies {name} to the token count, which a kernel cannot")
        rule = functools.partial(RULES[_FORMULAS[name]], functools.partial(self._combine, ()))
        return functools.reduce(rule, others, first) if others else rule(first)

    def _count(self, size: int) -> Value:
        """Turns a number of elements into a value."""
        if size % TOKENS:
            return self.values.constant(size)
        tokens = Value(self.values.builder.add("tokens"))
        return tokens if size == TOKENS else self._combine((), "mul", tokens, size // TOKENS)


def _name(node: fx.Node) -> str:
    """Names an operator without its overload, and without the mark of an in-place one."""
    target = getattr(node.target, "overloadpacket", node.target)
    known = getattr(node.target, "namespace", "aten") == "aten"
    return str(getattr(target, "__name__", target)).removesuffix("_") if known else ""


def _unknown(node: fx.Node) -> Unfusable:
    hint = "; use amax or amin" if _name(node) in ("max", "min") else ""
    operation = getattr(node.target, "__name__", node.target)
    return Unfusable(f"{operation} is not among the operations that a kernel can do{hint}")


def _writes(node: fx.Node) -> bool:
    schema = getattr(node.target, "_schema", None)
    return schema is not None and schema.is_mutable


def _tensor(node: Any) -> Tensor:
    tensor: Tensor = node.meta["val"]
    return tensor


def _storage(node: fx.Node) -> object:
    tensor = node.meta.get("val")
    return StorageWeakRef(tensor.untyped_storage()) if isinstance(tensor, Tensor) else None


def _hint(size: Any) -> int:
    """Returns a size with `TOKENS` in place of M."""
    size = size.meta["val"] if isinstance(size, fx.Node) else size
    hint: int | None = size.node.hint if isinstance(size, SymInt) else size
    if hint is None:
        raise Unfusable("its shape depends on the data")
    return int(hint)


def _shape(tensor: Tensor) -> Shape:
    shape = tuple(map(_hint, tensor.shape))
    if 0 in shape:
        raise Unfusable("its result is empty")
    return shape


def _is_contiguous(tensor: Tensor) -> bool:
    shape = _shape(tensor)
    strides = enumerate(map(_hint, tensor.stride()))
    return all(shape[i] == 1 or stride == math.prod(shape[i + 1 :]) for i, stride in strides)
