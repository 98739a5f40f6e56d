"""A key that changes whenever a function may have come to mean something else.

The key holds the function's code and the present value of everything that the code can read from
outside: defaults, closure cells, globals, and the attributes that it names on them, such as
`config.limit`. Functions among those values are followed in turn. Making a key runs on every call,
so the bytecode is searched only once.
"""

import builtins
import dis
import enum
import functools
import numbers
from collections.abc import Iterator
from operator import attrgetter
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, NoneType
from typing import Any, NamedTuple

import torch

_MAX_DEPTH = 24  # beyond it, a value is taken to contain itself
_ATOMS = {NoneType, bool, int, str, bytes, range, type(...), torch.dtype, torch.device}
_STATELESS_PACKAGES = {"torch", "packmul", "math", "_operator", "_functools", "itertools"}
_STATELESS_BUILTINS = {
    getattr(builtins, name)
    for name in (
        *("abs", "all", "any", "bool", "dict", "divmod", "enumerate", "float", "int", "isinstance"),
        *("len", "list", "map", "max", "min", "pow", "print", "range", "reversed", "round"),
        *("slice", "sorted", "str", "sum", "tuple", "zip"),
    )
}
_GLOBAL, _SELF = -1, -2  # where a read starts, if not at a closure cell


class Opaque(Exception):
    """The function reads something whose changes cannot be seen. The argument describes it."""


class _Read(NamedTuple):
    scope: int
    name: str
    attributes: "attrgetter[Any] | None"


def fingerprint(value: Any, depth: int = 0) -> object:
    kind = type(value)
    if depth > _MAX_DEPTH:
        raise Opaque("a value that refers to itself")
    if kind is FunctionType:
        if value.__closure__ is None and _is_stateless(value.__globals__.get("__name__")):
            return value
        return _function(value, None, depth + 1)
    if kind is float:
        return value or repr(value) if value == value else "nan"  # 0.0 == -0.0, and nan != nan
    if kind in _ATOMS:
        return kind, value
    if kind is BuiltinFunctionType or kind is type:
        if value in _STATELESS_BUILTINS or _is_stateless(value.__module__):
            return value
        if kind is type and issubclass(value, Exception):
            return value
        if isinstance(owner := getattr(value, "__self__", None), dict | list | tuple | str):
            return value.__name__, fingerprint(owner, depth + 1)
    return kind, _parts(value, depth + 1)


def _parts(value: Any, depth: int) -> object:
    kind = type(value)
    if kind in (list, set, frozenset, tuple, torch.Size):
        return tuple([fingerprint(item, depth) for item in value])
    if kind is dict:
        return tuple([fingerprint(item, depth) for item in value.items()])
    if kind is functools.partial:
        return fingerprint((value.func, value.args, value.keywords), depth)
    if kind is MethodType and type(value.__func__) is FunctionType:
        return _function(value.__func__, value.__self__, depth)
    if isinstance(value, torch.nn.Module):
        hooks = [*value._forward_pre_hooks.values(), *value._forward_hooks.values()]
        return fingerprint([value.forward, *hooks], depth)
    if isinstance(value, numbers.Number | slice | enum.Enum | torch.finfo | torch.memory_format):
        return repr(value)
    if _is_stateless(getattr(value, "__objclass__", kind).__module__) and callable(value):
        return id(value), value  # such as Tensor.relu, or an ATen operator
    if callable(value) and type(value.__call__) is MethodType:
        return fingerprint(value.__call__, depth)
    raise Opaque(f"a {kind.__name__}")


def _function(function: FunctionType, owner: object, depth: int) -> object:
    code = function.__code__
    key: list[object] = [code]
    if function.__defaults__ or function.__kwdefaults__:
        key.append(fingerprint((function.__defaults__, function.__kwdefaults__), depth))
    cells: Any = function.__closure__
    for scope, name, attributes in _reads(code, owner is not None):
        try:
            if scope == _GLOBAL:
                names = function.__globals__
                value = names[name] if name in names else getattr(builtins, name)
            else:
                value = owner if scope == _SELF else cells[scope].cell_contents
            value = attributes(value) if attributes else value
        except (AttributeError, ValueError):  # not set, so only a branch that is not taken reads it
            key.append(None)
        else:
            key.append(fingerprint(value, depth))
    return tuple(key)


@functools.lru_cache(maxsize=4096)
def _reads(code: CodeType, is_method: bool) -> tuple[_Read, ...]:
    scopes = {name: i for i, name in enumerate(code.co_freevars)}
    if is_method:
        if not code.co_argcount:
            raise Opaque("a method without a named self")
        scopes[code.co_varnames[0]] = _SELF
    return tuple(
        _Read(_GLOBAL if is_global else scopes[name], name, attrgetter(path) if path else None)
        for is_global, name, path in dict.fromkeys(_chains(code))
        if is_global or name in scopes
    )


def _chains(code: CodeType) -> Iterator[tuple[bool, str, str]]:
    """Each name that is loaded here or in nested code, and the attributes taken straight after."""
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for i, step in enumerate(steps):
        if step.opname.startswith("IMPORT"):
            raise Opaque("a module that it imports")
        is_global = step.opname in ("LOAD_GLOBAL", "LOAD_NAME")
        if is_global or "LOAD_FAST" in step.opname or "DEREF" in step.opname:
            *others, name = step.argval if isinstance(step.argval, tuple) else [step.argval]
            yield from ((False, other, "") for other in others)  # one instruction may load two
            path = []
            while steps[i := i + 1].opname in ("LOAD_ATTR", "LOAD_METHOD"):
                path.append(steps[i].argval)
            yield is_global, name, ".".join(path)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _chains(constant)


@functools.cache
def _is_stateless(module: str | None) -> bool:
    return module is not None and module.partition(".")[0] in _STATELESS_PACKAGES
