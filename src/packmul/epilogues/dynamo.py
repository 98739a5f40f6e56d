"""Traces a user's epilogue while Dynamo traces its caller, where its graph becomes a constant.

This is the only module that uses Dynamo's internals. packmul's own gates do without it.
"""

import functools
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.overrides import TorchFunctionMode

from packmul.epilogues.bytecode import Opaque
from packmul.epilogues.fingerprint import Walk
from packmul.epilogues.matching import Failure, Function, Outline, find_outline
from packmul.epilogues.views import TOKENS, Shape, Unfusable, resolve

_SAMPLE_TOKENS = 2


def guarded_outline(
    function: Function, n: int, shapes: tuple[Shape, ...], dtypes: tuple[torch.dtype, ...]
) -> Outline | Failure:
    """Does what `find_outline` does, in a way that Dynamo can follow."""
    has_failed, fields = _constant_outline(n, shapes, dtypes)
    if has_failed:
        return Failure(*fields)
    # Dynamo cannot see what a constant depends on. Following the function itself once, on
    # tensors without data, makes it guard every global, cell and attribute that is read.
    sizes = [[resolve(s, _SAMPLE_TOKENS) for s in shape] for shape in [(TOKENS, n), *shapes]]
    kinds = zip(sizes, [torch.float32, *dtypes], strict=True)
    inputs = [torch.empty(size, dtype=dtype, device="meta") for size, dtype in kinds]
    with _GuardNumbers():
        function(*inputs)
    return Outline(*fields)


def dynamo_hint(size: int) -> int | None:
    """Returns the present value of a size without a guard on it, or None if it depends on data."""
    hint: int | None = _constant_hint()
    return hint


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _constant_hint() -> int | None:
    # The size comes from the caller's frame, as Dynamo takes only constants for arguments.
    size = InstructionTranslator.current_tx().output.current_tx.symbolic_locals["size"].realize()
    if isinstance(size, variables.tensor.SymNodeVariable):
        hint = size.sym_num.node.hint
    else:
        hint = size.as_python_constant()
    return None if hint is None else int(hint)


class _GuardNumbers(TorchFunctionMode):
    """Dynamo may make a number an input of its graph, but in ours it is a constant."""

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        for value in (*args, *kwargs.values()):
            if isinstance(value, float | int):
                guard_scalar(value)
        return func(*args, **kwargs)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _constant_outline(*signature: Any) -> Any:
    # The function comes from the caller's frame. As an argument, Dynamo would refuse any that
    # holds a module, such as `lambda acc: acc * self.scale`.
    state = InstructionTranslator.current_tx().output
    function = _real(state.current_tx.symbolic_locals["function"], state.side_effects)
    _check_unassigned(function, state.side_effects)
    outline = find_outline(function, *signature)
    return isinstance(outline, Failure), tuple(outline)


def _real(variable: Any, side_effects: Any) -> Any:
    """Returns the object that one of Dynamo's variables stands for."""
    if variable is None:
        return None
    real = functools.partial(_real, side_effects=side_effects)
    variable = variable.realize()
    match variable:
        case variables.NestedUserFunctionVariable():
            cells = getattr(variable.closure, "items", ())
            function = FunctionType(
                variable.get_code(),
                variable.f_globals,
                argdefs=real(variable.defaults),
                closure=tuple(CellType(real(side_effects.load_cell(cell))) for cell in cells),
            )
            function.__kwdefaults__ = real(variable.kwdefaults)
            return function
        case variables.UserMethodVariable():
            return MethodType(variable.fn, *map(real, variable.self_args()))
        case variables.functions.FunctoolsPartialVariable():
            keywords = {name: real(value) for name, value in variable.keywords.items()}
            return functools.partial(real(variable.func), *map(real, variable.args), **keywords)
        case variables.TupleVariable():
            return tuple(map(real, variable.items))
        case variables.TensorVariable():
            raise Unfusable("the epilogue cannot fuse a captured tensor; pass it in operands")
        case variables.tensor.SymNodeVariable():
            return variable.evaluate_expr()
        case variables.UserDefinedObjectVariable() if variable.source is not None:
            return variable.value
    return variable.as_python_constant()


def _check_unassigned(function: Function, side_effects: Any) -> None:
    """Dynamo defers assignments until its graph has run, so a trace would see the old values."""
    reach = _Reach()
    reach.whole_key(function)
    for owner, values in side_effects.store_attr_mutations.items():
        if owner.source is not None and (names := reach.names.intersection(values)):
            raise _assigned(f"`{min(names)}`")
    for key, value in reach.wholes.items():
        variable = side_effects.id_to_variable.get(key)
        if variable is not None and side_effects.is_modified(variable):
            raise _assigned(f"a {type(value).__name__}")


def _assigned(what: str) -> Unfusable:
    return Unfusable(
        f"the epilogue reads {what}, which the compiled code assigns; pass it in operands"
    )


class _Reach(Walk):
    """Finds what a function may read, and goes on past what has no fingerprint."""

    def __init__(self) -> None:
        super().__init__()
        self.names: set[str] = set()  # of globals and attributes
        self.wholes: dict[int, object] = {}  # by id, the values of which it may read any part
        self._seen: dict[int, object] = {}

    def key(self, value: Any, depth: int) -> None:
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(function := getattr(value, "__func__", value), FunctionType):
            self.names.update(_names(function.__code__))
            self.wholes.update({id(cell): cell for cell in function.__closure__ or ()})
        if isinstance(value, list | dict | set):
            self.wholes[id(value)] = value
        try:
            super().key(value, depth)
        except Opaque:
            self.wholes[id(value)] = value


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
