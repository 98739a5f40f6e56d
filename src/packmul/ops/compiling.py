"""Traces an epilogue while Dynamo traces its caller. The graph's text becomes a constant there."""

import contextlib
import functools
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch._dynamo import variables
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.fx.experimental.symbolic_shapes import guard_scalar
from torch.overrides import TorchFunctionMode

from packmul.epilogues.fingerprint import Opaque, fingerprint
from packmul.epilogues.gates import is_gate
from packmul.epilogues.matching import Function, Outline, find_outline
from packmul.epilogues.views import TOKENS, Shape, Unfusable, resolve

_SAMPLE_TOKENS = 2


def guarded_outline(
    function: Function, n: int, shapes: tuple[Shape, ...], dtypes: tuple[torch.dtype, ...]
) -> Outline | str:
    """`find_outline`, for Dynamo to follow."""
    outline = _constant_outline(n, shapes, dtypes)
    if isinstance(outline, str):
        return outline
    if not is_gate(function):
        # Dynamo cannot see what a constant depends on. Following the function itself once, on
        # tensors without data, makes it guard every global, cell and attribute that is read.
        sizes = [[resolve(s, _SAMPLE_TOKENS) for s in shape] for shape in [(TOKENS, n), *shapes]]
        kinds = zip(sizes, [torch.float32, *dtypes], strict=True)
        inputs = [torch.empty(size, dtype=dtype, device="meta") for size, dtype in kinds]
        with _GuardNumbers():
            function(*inputs)
    return Outline(*outline)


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
    return outline if isinstance(outline, str) else tuple(outline)


def _real(variable: Any, side_effects: Any) -> Any:
    """The object that one of Dynamo's variables stands for."""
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
            return MethodType(variable.fn, real(variable.obj))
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
    assigned = {
        name
        for owner, values in side_effects.store_attr_mutations.items()
        for name in values
        if owner.source is not None
    }
    with contextlib.suppress(Opaque):
        for name in assigned.intersection(_names(fingerprint(function))):
            raise Unfusable(
                f"the epilogue reads `{name}`, which the compiled code assigns; pass it in operands"
            )


def _names(key: object) -> Iterator[str]:
    """The globals and attributes that the code in a fingerprint mentions."""
    if isinstance(key, CodeType):
        yield from key.co_names
        key = key.co_consts
    if isinstance(key, tuple):
        for part in key:
            yield from _names(part)
